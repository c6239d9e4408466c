"""Listing an archive by the rules for a folder."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from lm.errors import UserError
from lm.ingest.checksums import remembered
from lm.ingest.readers import archives, text
from lm.ingest.readers.compression import name_suffix, read_start
from lm.ingest.readers.members import File, Member
from lm.ingest.readers.rows import STRICT, Listener
from lm.ingest.sources import clutter, gitignore
from lm.ingest.sources.gitignore import Ignored
from lm.ingest.sources.listing import excluded
from lm.ingest.sources.split_names import folders_above, may_name_a_split


def has_archive_suffix(name: str) -> bool:
    return not name.endswith(".txt") and name_suffix(name) in archives.SUFFIXES


class Survey(BaseModel):
    """What must be known before an archive is read, since a tar's files come in any order."""

    telling_names: dict[str, list[str]] = {}  # by folder
    gitignores: dict[str, str] = {}  # by folder
    may_have_splits: bool = False


def survey(path: File, start: bytes) -> Survey:
    def compute() -> str:
        found = Survey()
        with suppress(UserError):  # Reading it will say what is wrong.
            for member in archives.members(path, start, STRICT):
                parts = (*member.folders, member.name)
                for n, name in enumerate(parts):
                    if name in clutter.TELLING_NAMES:
                        names = found.telling_names.setdefault("/".join(parts[:n]), [])
                        names[:] = {*names, name}
                if member.name == gitignore.FILE_NAME:
                    rules = read_start(member, text.SHORT_FILE).decode("utf-8-sig", "replace")
                    found.gitignores["/".join(member.folders)] = rules
                found.may_have_splits |= may_name_a_split("/".join(parts))
                found.may_have_splits |= has_archive_suffix(member.name)
        return json.dumps(found.model_dump())

    if isinstance(path, Path):
        return Survey(**json.loads(remembered([(path, path.stat())], "survey", compute)))
    return Survey(**json.loads(compute()))


def archive_has_match(path: File, pattern: str) -> bool:
    """Whether it is an archive in which a pattern of --exclude matches something."""
    try:
        if not archives.is_archive(path, start := read_start(path, text.SAMPLE)):
            return False
        for member in archives.members(path, start, STRICT):
            inner = "/".join((*member.folders, member.name))
            if any(excluded(f"{path}/{n}", [pattern]) for n in (*folders_above(inner), inner)):
                return True
            if has_archive_suffix(member.name) and archive_has_match(member, pattern):
                return True
    except UserError:  # There is no telling, and reading it will say what is wrong.
        return True
    return False


@dataclass(frozen=True)
class ArchiveListing:
    exclude: Sequence[str]
    inside: str | None  # the name or glob to take from the outermost archive

    def entries(self, path: File, start: bytes, listener: Listener) -> Iterator[Member]:
        """The files to read. The listener hears of the others."""
        known = survey(path, start)
        inside = self.inside if isinstance(path, Path) else None
        # All that the user spelled out is read, whatever it is called.
        outright = re.split(r"[*?[]", f"{inside}/")[0] if inside else ""

        @cache
        def ignored_in(folder: str) -> Ignored | None:
            """None if the folder is left out."""
            ignored = ignored_in(folder.rpartition("/")[0]) if folder else Ignored()
            if ignored is None or (folder and is_left_out(folder, ignored, is_folder=True)):
                return None
            if outright.startswith(f"{folder}/" if folder else "") and inside:
                return ignored
            rules = known.gitignores.get(folder)
            return ignored.adding(rules, f"{folder}/" if folder else "") if rules else ignored

        def is_left_out(inner: str, ignored: Ignored, is_folder: bool) -> bool:
            reason = excluded(f"{path}/{inner}", self.exclude, in_archive=True)
            if not (reason or outright.startswith(f"{inner}/")):
                reason = _reason(inner, is_folder, known, ignored)
            if reason:
                listener.skipped(reason, f"{path}/{inner}")
            return bool(reason)

        has_match = False
        for member in archives.members(path, start, listener):
            inner = "/".join((*member.folders, member.name))
            if inside and not any(_is_chosen(n, inside) for n in (*folders_above(inner), inner)):
                continue
            has_match = True
            ignored = ignored_in("/".join(member.folders))
            if ignored is not None and not is_left_out(inner, ignored, is_folder=False):
                yield member
        if inside and not has_match:
            raise UserError(f"Nothing in {path} matches {inside}.")

    def names(self, path: File, start: bytes) -> Iterator[str]:
        """The files to read, with those of the archives within, as far as it is sound."""
        with suppress(UserError):  # Reading it will say what is wrong.
            for member in self.entries(path, start, STRICT):
                first = read_start(member, text.SAMPLE) if has_archive_suffix(member.name) else b""
                if archives.is_archive(member, first):
                    yield from self.names(member, first)
                else:
                    yield str(member)


def _reason(inner: str, is_folder: bool, known: Survey, ignored: Ignored) -> str | None:
    name = inner.rpartition("/")[2]
    if name.startswith(".") or name == "__MACOSX":
        return "hidden files and folders in archives"
    if is_folder and (reason := clutter.folder_reason(name, known.telling_names.get(inner, ()))):
        return reason
    if not is_folder and (reason := clutter.name_reason(name)):
        return reason
    return gitignore.REASON if ignored.has(f"{inner}/" if is_folder else inner) else None


def _is_chosen(name: str, inside: str) -> bool:
    return name == inside or fnmatch(name, inside.replace("**/", "*"))
