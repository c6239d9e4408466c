"""Listing the files of a folder or a glob, and saying what is left out."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from lm.data.rows import Listener
from lm.files import LOCK_FILE
from lm.tokenizer.core import FILE_NAME as TOKENIZER_FILE


@dataclass(frozen=True)
class Files:
    """Folders are listed anew for each pass, so a long list is never held."""

    roots: Sequence[str]
    exclude: Sequence[str] = ()
    named: bool = False  # given by name, so it is an error if one cannot be used
    glob_base: str | None = None  # if the roots are a glob's matches, the folder that it starts in

    def walk(self, listener: Listener) -> Iterator[str]:
        verdicts: dict[Path, bool] = {}
        for root in self.roots:
            if self.glob_base is not None:
                if not self._is_in_skipped_folder(root, verdicts, listener):
                    yield from self._entry(root, listener, frozenset())
            elif os.path.isdir(root):
                yield from self._folder(root, listener, frozenset())
            elif not self._is_excluded(root, listener):
                yield root

    def _folder(self, path: str, listener: Listener, above: frozenset[str]) -> Iterator[str]:
        above |= {os.path.realpath(path)}
        for name in sorted(os.listdir(path)):
            yield from self._entry(os.path.join(path, name), listener, above)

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

    def _is_excluded(self, path: str, listener: Listener) -> bool:
        """A pattern may be a name, the end of a path, or a whole path."""
        for pattern in self.exclude:
            full, plain = os.path.abspath(path), os.path.normpath(os.path.expanduser(pattern))
            forms = (os.path.abspath(plain), f"*{os.sep}{plain.removeprefix('**' + os.sep)}")
            if full == forms[0] or any(fnmatch(full, form) for form in forms):
                listener.skipped(exclusion(pattern), path)
                return True
        return False

    def _is_in_skipped_folder(
        self, path: str, verdicts: dict[Path, bool], listener: Listener
    ) -> bool:
        """A glob reaches into folders that a walk would have stopped at."""
        depth = len(Path(self.glob_base or "").parts)
        for folder in reversed(Path(path).parents):
            if len(folder.parts) > depth:
                if folder not in verdicts:
                    name = str(folder)
                    verdicts[folder] = self._is_excluded(name, listener) or _is_our_output(
                        name, listener
                    )
                if verdicts[folder]:
                    return True
        return False


def exclusion(pattern: str) -> str:
    """The reason under which a pattern's matches are listed."""
    return f"by --exclude {pattern}"


def _is_our_output(folder: str, listener: Listener) -> bool:
    """Training on a folder that holds its own run must not change that run's corpus."""
    is_ours = any(Path(folder, name).exists() for name in (LOCK_FILE, TOKENIZER_FILE))
    if is_ours:
        listener.skipped("runs, stores and results", folder)
    return is_ours
