"""Local files as a source: listing a folder, a glob or an archive, and saying what is left out."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

from lm.config.schema import DataConfig
from lm.data.readers import archives, text
from lm.data.readers.compression import name_suffix, read_start
from lm.data.readers.members import File, Member
from lm.data.readers.rows import STRICT, Listener
from lm.data.sources.base import Document, Part, TextSource
from lm.data.sources.contents import file_documents
from lm.data.store.checksums import remembered, sha256
from lm.data.store.tally import Tally
from lm.errors import UserError
from lm.locks import LOCK_FILE
from lm.runtime.progress import Activity
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE


@dataclass(frozen=True)
class Files(TextSource):
    """Folders are listed anew for each pass, so a long list is never held."""

    roots: Sequence[str]
    exclude: Sequence[str] = ()
    named: bool = False  # given by name, so it is an error if one cannot be used
    glob_base: str | None = None  # if the roots are a glob's matches, the folder that it starts in
    inside: str | None = None  # if the root is an archive, the name or glob to take from it

    def parts(self, config: DataConfig, tally: Tally) -> Iterator[Part]:
        for path in self.walk(STRICT):  # What the walk leaves out is listed by the caller.
            yield partial(self._documents, Path(path), config, tally)

    def _documents(self, path: Path, config: DataConfig, tally: Tally) -> Iterator[Document]:
        start = read_start(path, text.SHORT_FILE + 1)
        if not archives.is_archive(path, start):
            yield from _read(path, start, self.named, config, tally)
            return
        for member, its_start in self._members(path, start, tally):
            yield from _read(member, its_start, False, config, tally)

    def _members(self, path: File, start: bytes, tally: Tally) -> Iterator[tuple[Member, bytes]]:
        """The files in an archive and in those that it holds, each with its first bytes."""
        is_skipped, matches = cache(partial(self._is_skipped_in_archive, tally)), 0
        tally.count_files(-1)  # An archive is a folder.
        for member in archives.members(path, start, tally):
            inner = list(accumulate((*member.folders, member.name), "{}/{}".format))
            if self.inside and member.depth == 1 and not any(map(self._is_chosen, inner)):
                continue
            matches += 1
            folders = [f"{path}/{name}" for name in inner[:-1]]
            if not (any(map(is_skipped, folders)) or is_skipped.__wrapped__(str(member))):
                tally.count_files(1)
                if archives.is_archive(member, first := read_start(member, text.SHORT_FILE + 1)):
                    yield from self._members(member, first, tally)
                else:
                    yield member, first
        if self.inside and not matches and not isinstance(path, Member):
            raise UserError(f"Nothing in {path} matches {self.inside}.")

    def _is_chosen(self, name: str) -> bool:
        return name == self.inside or fnmatch(name, (self.inside or "").replace("**/", "*"))

    def _is_skipped_in_archive(self, listener: Listener, path: str) -> bool:
        if (name := path.rpartition("/")[2]).startswith(".") or name == "__MACOSX":
            listener.skipped("hidden files and folders in archives", path)
            return True
        return self._is_excluded(path, listener, in_archive=True)

    def identity(self) -> object:
        return [self.named, self.content_hash(), *filter(None, [self.inside])]

    def content_hash(self) -> str:
        def statistics() -> Iterator[tuple[str, os.stat_result]]:
            for path in self.walk(STRICT):
                activity.total += (stat := os.stat(path)).st_size
                yield path, stat

        def compute() -> str:
            hasher = hashlib.sha256()
            for path in self.walk(STRICT):
                found = name_suffix(os.path.basename(path)), sha256(path, activity.advance)
                hasher.update(ascii(found).encode())
            return hasher.hexdigest()

        with Activity(f"hashing {self.glob_base or ', '.join(self.roots[:1])}") as activity:
            return remembered(statistics(), "content", compute)

    def walk(self, listener: Listener) -> Iterator[str]:
        @cache
        def is_skipped(folder: str) -> bool:
            return self._is_excluded(folder, listener) or _is_our_output(folder, listener)

        for root in self.roots:
            if self.glob_base is not None:
                # A glob reaches into folders that a walk would have stopped at.
                folders = Path(root).parents[::-1][len(Path(self.glob_base).parents) + 1 :]
                if not any(is_skipped(str(folder)) for folder in folders):
                    yield from self._entry(root, listener, frozenset())
            elif os.path.isdir(root):
                yield from self._folder(root, listener, frozenset())
            elif not self._is_excluded(root, listener):
                yield root

    def _folder(self, path: str, listener: Listener, above: frozenset[str]) -> Iterator[str]:
        above |= {os.path.realpath(path)}
        with os.scandir(path) as entries:  # which tells a file from a folder with no call for each
            names = sorted((e.name, e.is_file(follow_symlinks=False)) for e in entries)
        prefix = os.path.join(path, "")
        for name, is_file in names:
            if is_file and not self.exclude and not name.startswith("."):
                yield prefix + name
            else:
                yield from self._entry(prefix + name, listener, above)

    def _entry(self, path: str, listener: Listener, above: frozenset[str]) -> Iterator[str]:
        if self._is_excluded(path, listener):
            return
        if os.path.basename(path).startswith("."):
            listener.skipped("hidden files and folders", path)
        elif os.path.isfile(path):
            yield path
        elif not os.path.isdir(path):
            listener.skipped("broken links and special files", path)
        elif any(Path(folder).is_relative_to(os.path.realpath(path)) for folder in above):
            listener.skipped("link loops", path)
        elif not _is_our_output(path, listener):
            yield from self._folder(path, listener, above)

    def _is_excluded(self, path: str, listener: Listener, in_archive: bool = False) -> bool:
        """A pattern may be a name, the end of a path, or a whole path."""
        for pattern in self.exclude:
            full, plain = os.path.abspath(path), os.path.normpath(os.path.expanduser(pattern))
            forms = (os.path.abspath(plain), f"*{os.sep}{plain.removeprefix('**' + os.sep)}")
            if full == forms[0] or any(fnmatch(full, form) for form in forms):
                listener.skipped(exclusion(pattern, in_archive), path)
                return True
        return False


def _read(
    path: File, start: bytes, named: bool, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    for first in (found := file_documents(path, start, named, config, tally)):
        tally.opened(path)
        yield first
        yield from found


def exclusion(pattern: str, in_archive: bool = False) -> str:
    """The reason under which a pattern's matches are listed."""
    return f"by --exclude {pattern}" + " in archives" * in_archive


def _is_our_output(folder: str, listener: Listener) -> bool:
    """Training on a folder that holds its own run must not change that run's corpus."""
    is_ours = any(Path(folder, name).exists() for name in (LOCK_FILE, TOKENIZER_FILE))
    if is_ours:
        listener.skipped("runs, stores and results", folder)
    return is_ours
