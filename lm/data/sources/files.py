"""Local files as a source: listing a folder or a glob, saying what is left out, and reading."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, partial
from itertools import islice
from pathlib import Path

from lm.config.schema import DataConfig
from lm.data.readers.compression import content_suffix
from lm.data.readers.rows import STRICT, Listener, Row
from lm.data.readers.tables import read_rows, table_format
from lm.data.readers.text import BLOCK, BinaryFile, find_encoding, open_text, read_short_text
from lm.data.sources.base import Document, Part, TextSource
from lm.data.sources.columns import TEXT_COLUMNS, row_documents
from lm.data.store.checksums import remembered, sha256
from lm.data.store.summary import Tally
from lm.errors import UserError
from lm.locks import LOCK_FILE
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE


@dataclass(frozen=True)
class Files(TextSource):
    """Folders are listed anew for each pass, so a long list is never held."""

    roots: Sequence[str]
    exclude: Sequence[str] = ()
    named: bool = False  # given by name, so it is an error if one cannot be used
    glob_base: str | None = None  # if the roots are a glob's matches, the folder that it starts in

    def parts(self, config: DataConfig, tally: Tally) -> Iterator[Part]:
        for path in self.walk(STRICT):  # What the walk leaves out is listed by the caller.
            yield partial(_documents, Path(path), self.named, config, tally)

    def identity(self) -> object:
        return [self.named, self.content_hash()]

    def content_hash(self) -> str:
        def compute() -> str:
            hasher = hashlib.sha256()
            for path in self.walk(STRICT):
                hasher.update(ascii((content_suffix(Path(path)), sha256(path))).encode())
            return hasher.hexdigest()

        return remembered(self.walk(STRICT), "content", compute)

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


def exclusion(pattern: str) -> str:
    """The reason under which a pattern's matches are listed."""
    return f"by --exclude {pattern}"


def _is_our_output(folder: str, listener: Listener) -> bool:
    """Training on a folder that holds its own run must not change that run's corpus."""
    is_ours = any(Path(folder, name).exists() for name in (LOCK_FILE, TOKENIZER_FILE))
    if is_ours:
        listener.skipped("runs, stores and results", folder)
    return is_ours


def _documents(path: Path, named: bool, config: DataConfig, tally: Tally) -> Iterator[Document]:
    kind, columns = table_format(path), [config.column] if config.column else TEXT_COLUMNS
    try:
        if kind and (named or kind != ".json" or _holds_rows(path, columns, config.encoding)):
            rows = read_rows(path, columns, config.encoding, tally, guessing=not config.column)
            yield from row_documents(rows, config, tally, str(path))
            return
        if kind:
            reason = "looking for rows in JSON that is no table, and read it as text"
            tally.skipped(reason, str(path))
        if (text := read_short_text(path)) is not None:
            yield Document.of(text, str(path))
        else:
            encoding = find_encoding(path, config.encoding, tally)
            yield Document(str(path), partial(_pieces, path, encoding))
    except BinaryFile:
        if named:
            raise
        tally.skipped("binary files", str(path))


def _pieces(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield from iter(lambda: file.read(BLOCK), "")


def _holds_rows(path: Path, columns: Sequence[str], encoding: str | None) -> bool:
    """A folder of source code holds JSON that is no table, such as package.json: that is text."""
    rows: list[Row] = []
    with suppress(UserError):
        rows.extend(islice(read_rows(path, (), encoding, Tally(False)), 2))
    return len(rows) > 1 or any(row.has(column) for row in rows for column in columns)
