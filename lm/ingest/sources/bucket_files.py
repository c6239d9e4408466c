"""Files in a bucket as a source. Each is downloaded when it is read, and then let go."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from lm.errors import UserError
from lm.ingest.readers.members import Expansion, File, Member
from lm.ingest.readers.rows import STRICT, Listener
from lm.ingest.sources import clutter, gitignore
from lm.ingest.sources.archive_listing import has_archive_suffix
from lm.ingest.sources.files import Files, telling_part
from lm.ingest.sources.folder_rules import FolderRules, add_telling_names
from lm.ingest.sources.listing import Entry, Listing
from lm.ingest.sources.split_names import SplitNames, folders_above
from lm.network.buckets import Bucket
from lm.network.storage import Listed


def before_wildcard(address: Bucket) -> tuple[Bucket, str]:
    """The folder in which a glob starts, and the rest of it, which is empty if it is no glob."""
    start = re.split(r"[*?[]", address.root)[0]
    if start == address.root:
        return address, ""
    root = start.rpartition("/")[0]
    return Bucket(address.scheme, root), address.root.removeprefix(f"{root}/")


def matching(listing: Mapping[str, Listed], pattern: str) -> dict[str, Listed]:
    """In the order that they would have on a disk. With no pattern, it gives all of them.

    A folder that matches stands for all that it holds, unless the pattern has `**`.
    """
    from fsspec.utils import glob_translate

    is_match = re.compile(glob_translate(pattern)).match
    found = []
    for name in listing:
        candidates = [name] if "**" in pattern else [*folders_above(name), name]
        match = next(filter(is_match, candidates), None) if pattern else ""
        if match is not None:
            found.append((match, name.split("/"), name))
    return {name: listing[name] for *_, name in sorted(found)}


def tells_of_its_folder(name: str) -> bool:
    """Whether the rules for a folder go by it, even if a glob does not match it."""
    parts = name.split("/")
    return parts[-1] == gitignore.FILE_NAME or not clutter.TELLING_NAMES.isdisjoint(parts)


class _BucketFile(Member):
    """The readers take it as they take an archive's member, which also has no path of its own."""

    def __str__(self) -> str:
        return "/".join((*self.folders, self.name))

    @property
    def depth(self) -> int:
        return 0


class _BucketListing(Listing):
    def __init__(self, files: "BucketFiles"):
        super().__init__((), files.exclude, glob_base=str(files.folder))
        self._files = files

    def everything(self) -> Iterator[str]:
        for name in self._files.listed:
            yield from map(self.full, (*folders_above(name), name))

    def _entries(self) -> Iterator[Entry]:
        folder, names = self._files.folder, list(self._files.listed)
        telling_names: dict[str, list[str]] = {}
        for name in self._files.beside:
            add_telling_names(telling_names, name.split("/"))
        left_out: list[Entry] = []
        rules = FolderRules(
            str(folder),
            self._exclude,
            telling_names,
            self._gitignores(),
            lambda reason, place: left_out.append((place, reason)),
            in_archive=False,
            outright=f"{names[0]}/" if self._files.named else "",
        )
        for name in names:
            if rules.allows(name):
                yield self.full(name), None
            elif left_out:
                yield left_out.pop()

    def _gitignores(self) -> dict[str, str]:
        """One that hides the whole source is there to keep data out of git, and does not count."""
        names = [n for n in self._files.beside if n.rpartition("/")[2] == gitignore.FILE_NAME]
        found = self._files.folder.read_present(names)
        rules = {
            n.rpartition("/")[0]: data.decode("utf-8-sig", "replace") for n, data in found.items()
        }
        if "" in rules and gitignore.Ignored().adding(rules[""], "").has_everything:
            del rules[""]
        return rules


@dataclass(frozen=True)
class BucketFiles(Files):
    folder: Bucket = field(kw_only=True)
    listed: Mapping[str, Listed] = field(kw_only=True)  # by their names there, in order
    beside: Sequence[str] = field(kw_only=True)  # the names that tell of their folders

    is_remote = True

    @cached_property
    def listing(self) -> Listing:
        return _BucketListing(self)

    def size_of(self, path: str) -> int:
        return self.listed[self.listing.relative(path)].size

    def content_hash(self, walk: Callable[[Listener], Iterator[str]] | None = None) -> str:
        """By the versions that the bucket gives, so nothing is read."""
        hasher = hashlib.sha256()
        for name in map(self.listing.relative, (walk or self.walk)(STRICT)):
            found = telling_part(name.rpartition("/")[2]), *self.listed[name]
            hasher.update(ascii(found).encode())
        return hasher.hexdigest()

    @contextmanager
    def opened(self, path: str) -> Iterator[File]:
        with self.folder.reading(self.listing.relative(path)) as copy:
            if (size := copy.stat().st_size) != self.size_of(path):
                raise UserError(f"{path} has changed since it was listed. Repeat the command.")
            folder, _, name = path.rpartition("/")
            total = Expansion(path, size)
            yield _BucketFile(copy, (folder,), name, size, lambda: copy.open("rb"), total)

    def _may_be_an_archive(self, path: str) -> bool:
        """Only by its name, since looking into it means downloading it."""
        return has_archive_suffix(path)

    def _splits_in(self, path: str) -> SplitNames | None:
        return super()._splits_in(path) if has_archive_suffix(path) else None
