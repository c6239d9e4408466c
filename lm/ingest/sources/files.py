"""Local files as a source: a file, a folder, a glob or an archive, whole or by its splits."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from lm.ingest.checksums import remembered, sha256
from lm.ingest.readers import archives, text
from lm.ingest.readers.compression import name_suffix, read_start
from lm.ingest.readers.members import File, Member, is_outermost
from lm.ingest.readers.rows import STRICT, BrokenRow, Listener
from lm.ingest.sources import clutter
from lm.ingest.sources.archive_listing import (
    ArchiveListing,
    archive_has_match,
    has_archive_suffix,
    remembered_of,
    survey,
)
from lm.ingest.sources.base import Document, Part, Reading, TextSource
from lm.ingest.sources.contents import file_documents
from lm.ingest.sources.listing import Listing, excluded
from lm.ingest.sources.split_names import FileSplit, SplitNames, folders_above
from lm.ingest.summary import Tally
from lm.runtime.progress import Activity


@dataclass(frozen=True)
class Files(TextSource):
    roots: Sequence[str]
    exclude: Sequence[str] = ()
    named: bool = False  # given by name, so it is an error if one cannot be used
    glob_base: str | None = None  # if the roots are a glob's matches, the folder that it starts in
    inside: str | None = None  # if the root is an archive, the name or glob to take from it

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.roots, self.exclude, self.glob_base)

    def walk(self, listener: Listener) -> Iterator[str]:
        for path, reason in self.listing:
            if reason:
                listener.skipped(reason, path)
            else:
                yield path

    def parts(self, reading: Reading, tally: Tally) -> Iterator[Part]:
        for path in self.walk(STRICT):  # What the walk leaves out is listed by the caller.
            yield partial(self.read, path, reading, tally)

    def opened(self, path: str) -> AbstractContextManager[File]:
        """One of those that `walk` gives, for the readers."""
        return nullcontext(Path(path))

    def has_match(self, pattern: str) -> bool:
        if any(excluded(path, [pattern]) for path in self.listing.everything()):
            return True
        for path in filter(self._may_be_an_archive, self.walk(STRICT)):
            with self.opened(path) as file:
                if archive_has_match(file, pattern):
                    return True
        return False

    def _may_be_an_archive(self, path: str) -> bool:
        return self.named or has_archive_suffix(path) or not name_suffix(os.path.basename(path))

    def identity(self) -> object:
        whole = [self.named, self.content_hash()]
        return [*whole, self.inside] if self.inside else whole

    def content_hash(self, walk: Callable[[Listener], Iterator[str]] | None = None) -> str:
        """Of all the files, or of those that `walk` gives."""
        paths = partial(walk or self.walk, STRICT)

        def statistics() -> Iterator[tuple[str, os.stat_result]]:
            for path in paths():
                stat = os.stat(path)
                activity.total += stat.st_size
                yield path, stat

        def compute() -> str:
            hasher = hashlib.sha256()
            for path in paths():
                found = telling_part(os.path.basename(path)), sha256(path, activity.advance)
                hasher.update(ascii(found).encode())
            return hasher.hexdigest()

        with Activity(f"hashing {self.glob_base or ', '.join(self.roots[:1])}") as activity:
            return remembered(statistics(), "content", compute)

    def by_split(self, listener: Listener) -> tuple[TextSource, TextSource | None]:
        """The listener hears of the test files."""
        in_archives: dict[str, SplitNames] = {}

        def names() -> Iterator[str]:
            for path in self.walk(STRICT):
                name = self.listing.relative(path)
                if (self.named or has_archive_suffix(name)) and (inner := self._splits_in(path)):
                    in_archives[name] = inner
                elif not self.named:
                    yield name

        found = SplitNames.among(names())
        for archive, inner in in_archives.items():
            found.splits |= {f"{archive}/{name}": split for name, split in inner.splits.items()}
            found.has_others |= inner.has_others
        if not found.has_others:  # Then validation files are the corpus, or else test files are.
            kept = "validation" if "validation" in found.splits.values() else "test"
            found.splits = {name: split for name, split in found.splits.items() if split != kept}
        if not found.splits:
            return self, None
        for name, split in found.splits.items():
            if split == "test":
                listener.skipped("test sets", self.listing.full(name))
        training = _OneSplit(self, found, "train", frozenset(in_archives))
        if "validation" not in found.splits.values():
            return training, None
        return training, replace(training, split="validation")

    def _splits_in(self, path: str) -> SplitNames | None:
        """If it is an archive that has some."""
        with self.opened(path) as archive:
            start = b""

            def compute() -> str:
                names = ArchiveListing(self.exclude, self.inside).names(archive, start)
                return json.dumps(asdict(SplitNames.among(n[len(f"{archive}/") :] for n in names)))

            with suppress(BrokenRow):  # Reading it will say what is wrong.
                start = read_start(archive, text.SAMPLE)
            if not (archives.is_archive(archive, start) and survey(archive, start).may_have_splits):
                return None
            purpose = ascii(["splits", self.exclude, self.inside])
            found = SplitNames(**json.loads(remembered_of(archive, purpose, compute)))
        return found if found.splits else None

    def read(
        self,
        path: str,
        reading: Reading,
        tally: Tally,
        is_wanted: Callable[[str], bool] = lambda _: True,
        is_quiet: bool = False,
    ) -> Iterator[Document]:
        """`is_wanted` chooses an archive's members by their names in it, which start with a slash.

        With `is_quiet`, another pass says what an archive's listing leaves out.
        """
        with self.opened(path) as file:

            def is_wanted_member(member: Member) -> bool:
                return is_wanted(str(member).removeprefix(str(file)))

            yield from self._documents(file, reading, tally, is_wanted_member, is_quiet)

    def _documents(
        self,
        path: File,
        reading: Reading,
        tally: Tally,
        is_wanted: Callable[[Member], bool],
        is_quiet: bool,
    ) -> Iterator[Document]:
        named = self.named and is_outermost(path)
        try:
            start = read_start(path, text.SHORT_FILE + 1)
            if archives.is_archive(path, start):
                tally.count_files(-1)  # An archive is a folder.
                listing = ArchiveListing(self.exclude, self.inside)
                for member in listing.entries(path, start, STRICT if is_quiet else tally):
                    if is_wanted(member):
                        tally.count_files(1)
                        yield from self._documents(member, reading, tally, is_wanted, is_quiet)
            elif (reason := clutter.content_reason(start)) and not self._is_named_outright(path):
                tally.skipped(reason, str(path))
            else:
                for document in file_documents(path, start, named, reading, tally):
                    if reading.data.skip_broken and len(start) > text.SHORT_FILE:
                        deque(document.pieces(), maxlen=0)  # Later would be too late to skip it.
                    yield document
        except BrokenRow as error:
            tally.broken(error, "files")

    def _is_named_outright(self, path: File) -> bool:
        if isinstance(path, Member) and not is_outermost(path):
            return path.depth == 1 and self.inside == "/".join((*path.folders, path.name))
        return self.named


@dataclass(frozen=True)
class _OneSplit(TextSource):
    files: Files
    names: SplitNames
    split: FileSplit
    shared_archives: frozenset[str]  # which hold files of several splits

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.files.is_remote

    def walk(self, listener: Listener) -> Iterator[str]:
        """Only the training split says what is left out, so that it is said once."""
        for path in self.files.walk(listener if self.split == "train" else STRICT):
            name = self.files.listing.relative(path)
            if self._has(name) or (name in self.shared_archives and name in self._containers):
                yield path

    def parts(self, reading: Reading, tally: Tally) -> Iterator[Part]:
        for path in self.walk(STRICT):
            name = self.files.listing.relative(path)
            if name in self.shared_archives:
                is_wanted = partial(self._has_member, name)
                is_quiet = self.split != "train"
                yield partial(self.files.read, path, reading, tally, is_wanted, is_quiet)
            else:
                yield partial(self.files.read, path, reading, tally)

    def size_of(self, path: str) -> int:
        return self.files.size_of(path)

    def has_match(self, pattern: str) -> bool:
        return self.files.has_match(pattern)

    def identity(self) -> object:
        """Files that are not in archives are told apart by the hash."""
        inner = [
            [name.removeprefix(archive), split]
            for archive in sorted(self.shared_archives)
            for name, split in self.names.splits.items()
            if name.startswith(f"{archive}/")
        ]
        whole = [self.files.named, self.files.content_hash(self.walk), self.files.inside]
        return [*whole, self.split, inner]

    def _has(self, name: str) -> bool:
        return (self.names.of(name) or "train") == self.split

    def _has_member(self, archive: str, member: str) -> bool:
        name = archive + member
        return self._has(name) or name in self._containers

    @cached_property
    def _containers(self) -> set[str]:
        """The folders and archives that have something of this split's in them."""
        own = (name for name, split in self.names.splits.items() if split == self.split)
        return {above for name in own for above in folders_above(name)}


def telling_part(name: str) -> str:
    """As much of a name as may change how the file is read. Other renames keep the store."""
    suffix = name_suffix(name)
    return name if suffix in (".json", ".arrow") or name.startswith("~$") else suffix
