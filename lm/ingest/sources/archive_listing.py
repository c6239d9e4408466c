"""Listing an archive by the rules for a folder."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from pydantic import BaseModel

from lm.errors import UserError
from lm.ingest.checksums import remembered
from lm.ingest.readers import archives, text
from lm.ingest.readers.compression import name_suffix, read_start
from lm.ingest.readers.members import File, Member, is_outermost
from lm.ingest.readers.rows import STRICT, Listener
from lm.ingest.sources import gitignore
from lm.ingest.sources.folder_rules import FolderRules, add_telling_names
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
                add_telling_names(found.telling_names, parts)
                if member.name == gitignore.FILE_NAME:
                    rules = read_start(member, text.SHORT_FILE).decode("utf-8-sig", "replace")
                    found.gitignores["/".join(member.folders)] = rules
                found.may_have_splits |= may_name_a_split("/".join(parts))
                found.may_have_splits |= has_archive_suffix(member.name)
        return json.dumps(found.model_dump())

    return Survey(**json.loads(remembered_of(path, "survey", compute)))


def remembered_of(path: File, purpose: str, compute: Callable[[], str]) -> str:
    """Only a file on a disk can be known again."""
    if isinstance(path, Path):
        return remembered([(path, path.stat())], purpose, compute)
    return compute()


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
        inside = self.inside if is_outermost(path) else None
        rules = FolderRules(
            str(path),
            self.exclude,
            known.telling_names,
            known.gitignores,
            listener.skipped,
            in_archive=True,
            # With the slash, a glob that starts with a wildcard still spells out the top.
            outright=(re.split(r"[*?[]", f"{inside}/")[0] or "/") if inside else "",
        )
        has_match = False
        for member in archives.members(path, start, listener):
            inner = "/".join((*member.folders, member.name))
            if inside and not any(_is_chosen(n, inside) for n in (*folders_above(inner), inner)):
                continue
            has_match = True
            if rules.allows(inner):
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


def _is_chosen(name: str, inside: str) -> bool:
    return name == inside or fnmatch(name, inside.replace("**/", "*"))
