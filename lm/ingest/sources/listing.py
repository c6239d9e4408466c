"""Listing a folder or a glob's matches: the files to read, and why the others are left out."""

import marshal
import os
import zlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from lm.files import cache_folder
from lm.ingest.sources import clutter, gitignore
from lm.ingest.sources.gitignore import Ignored
from lm.ingest.sources.split_names import is_about_the_folder

Entry = tuple[str, str | None]  # a path, and the reason if it is left out
_ENTRIES_IN_A_BLOCK = 4096


class Listing:
    """It is made once, and kept compressed at a few bytes a file, so every pass sees the same."""

    def __init__(self, roots: Sequence[str], exclude: Sequence[str], glob_base: str | None):
        self._roots = roots
        self._exclude = exclude
        self._glob_base = glob_base
        is_a_folder = glob_base is None and len(roots) == 1 and os.path.isdir(roots[0])
        self._prefix = os.path.join(roots[0] if is_a_folder else glob_base or "", "")

    def __iter__(self) -> Iterator[Entry]:
        for block in self._blocks:
            yield from marshal.loads(zlib.decompress(block))

    def everything(self) -> Iterator[str]:
        """Every file and folder, with what lies in the folders that are left out."""
        yield from (path for path, _ in self)
        for path in (path for path, reason in self if reason):
            for folder, folders, files in os.walk(path):
                yield from (os.path.join(folder, name) for name in (*folders, *files))

    def relative(self, path: str) -> str:
        """From the folder, or from where the glob starts."""
        return path.removeprefix(self._prefix).replace(os.sep, "/")

    def full(self, relative: str) -> str:
        return self._prefix + relative

    @cached_property
    def _blocks(self) -> list[bytes]:
        entries = self._entries()
        blocks = []
        while block := list(islice(entries, _ENTRIES_IN_A_BLOCK)):
            blocks.append(zlib.compress(marshal.dumps(block), 1))
        return blocks

    def _entries(self) -> Iterator[Entry]:
        if self._glob_base is not None:
            yield from self._matches(self._ignored_at(self._glob_base))
            return
        for root in self._roots:
            if os.path.isdir(root):
                yield from self._folder(root, self._ignored_at(root), frozenset())
            else:
                yield root, excluded(root, self._exclude)

    def _ignored_at(self, top: str) -> Ignored:
        """Rules that hide the whole source are there to keep data out of git, and do not count."""

        def names_left(ignored: Ignored) -> Iterator[str]:
            is_glob = self._glob_base is not None
            entries = self._matches(ignored) if is_glob else self._folder(top, ignored, frozenset())
            return (os.path.basename(path) for path, reason in entries if not reason)

        def leaves_text(ignored: Ignored) -> bool:
            return not all(map(is_about_the_folder, names_left(ignored)))

        above = gitignore.inherited(top)
        if above.rules and (above.has_everything or not leaves_text(above)):
            above = Ignored()
        if not (text := gitignore.read(top)):
            return above
        both = above.adding(text, "")
        leaves_enough = leaves_text(both) if both.has_everything else any(names_left(both))
        return both if leaves_enough else above

    def _matches(self, at_the_top: Ignored) -> Iterator[Entry]:
        """A glob reaches into folders that a walk would have stopped at."""
        stopped: list[Entry] = []

        @cache
        def ignored_in(folder: str) -> Ignored | None:
            if len(folder) <= len(self._prefix):
                return at_the_top
            if (ignored := ignored_in(os.path.dirname(folder))) is None:
                return None
            if reason := excluded(folder, self._exclude) or self._folder_reason(folder, ignored):
                stopped.append((folder, reason))
                return None
            return self._entering(folder, ignored)

        for root in self._roots:
            path = root.rstrip(os.sep)
            if (ignored := ignored_in(os.path.dirname(path))) is not None:
                yield from self._entry(path, ignored, frozenset())
            elif stopped:
                yield stopped.pop()

    def _folder(self, path: str, ignored: Ignored, above: frozenset[str]) -> Iterator[Entry]:
        above |= {os.path.realpath(path)}
        with os.scandir(path) as entries:  # which tells a file from a folder with no call for each
            is_file = {entry.name: entry.is_file(follow_symlinks=False) for entry in entries}
        prefix = os.path.join(path, "")
        has_rules = bool(self._exclude or ignored.rules)
        for name in sorted(is_file):
            if has_rules or not is_file[name] or name.startswith(".") or clutter.name_reason(name):
                yield from self._entry(prefix + name, ignored, above)
            else:
                yield prefix + name, None

    def _entry(self, path: str, ignored: Ignored, above: frozenset[str]) -> Iterator[Entry]:
        name = os.path.basename(path)
        if reason := excluded(path, self._exclude):
            yield path, reason
        elif name.startswith("."):
            yield path, "hidden files and folders"
        elif os.path.isfile(path):
            if reason := clutter.name_reason(name):
                yield path, reason
            else:
                yield path, gitignore.REASON if ignored.has(self.relative(path)) else None
        elif not os.path.isdir(path):
            yield path, "broken links and special files"
        elif any(Path(folder).is_relative_to(os.path.realpath(path)) for folder in above):
            yield path, "link loops"
        elif reason := self._folder_reason(path, ignored):
            yield path, reason
        else:
            yield from self._folder(path, self._entering(path, ignored), above)

    def _folder_reason(self, path: str, ignored: Ignored) -> str | None:
        holds = clutter.TELLING_NAMES.intersection(os.listdir(path))
        if reason := clutter.folder_reason(os.path.basename(path), holds):
            return reason
        if os.path.realpath(path) == self._our_cache:
            return clutter.CACHES
        return gitignore.REASON if ignored.has(f"{self.relative(path)}/") else None

    def _entering(self, folder: str, ignored: Ignored) -> Ignored:
        text = gitignore.read(folder)
        return ignored.adding(text, f"{self.relative(folder)}/") if text else ignored

    @cached_property
    def _our_cache(self) -> str:
        return os.path.realpath(cache_folder("checksums").parent)


def excluded(path: str, patterns: Sequence[str], in_archive: bool = False) -> str | None:
    """The reason, if a pattern matches. One may be a name, the end of a path, or a whole path."""
    for pattern in patterns:
        full = os.path.abspath(path)
        plain = os.path.normpath(os.path.expanduser(pattern))
        forms = (os.path.abspath(plain), f"*{os.sep}{plain.removeprefix('**' + os.sep)}")
        if full == forms[0] or any(fnmatch(full, form) for form in forms):
            return exclusion(pattern, in_archive)
    return None


def exclusion(pattern: str, in_archive: bool = False) -> str:
    """The reason under which a pattern's matches are listed."""
    return f"by --exclude {pattern} in archives" if in_archive else f"by --exclude {pattern}"
