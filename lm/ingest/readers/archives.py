"""The files in a zip or tar archive, one at a time, with nothing unpacked."""

import io
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

from lm.errors import UserError
from lm.ingest.readers.compression import (
    content_suffix,
    damaged,
    guarded,
    open_bytes,
    open_seekable,
)
from lm.ingest.readers.members import Expansion, File, Member, check_expansion, rewindable, size_of
from lm.ingest.readers.rows import Damaged, Listener

MAX_NESTING = 3
SUFFIXES = (".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
_ENCRYPTED = 1  # among the flags of a zip's entry
_TAR_MAGIC = slice(257, 263)
_OLD_OFFICE_START = b"\xd0\xcf\x11\xe0"
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_PACKAGE = re.compile(rb"(?s).{30}(\[Content_Types]|_rels/|docProps/|word/|xl/|mimetype)")


def is_archive(path: File, start: bytes) -> bool:
    """Word files, wheels and many others are zips too, so a zip must not be named otherwise."""
    if start.startswith(_ZIP_STARTS):
        suffix = content_suffix(path)
        return suffix in SUFFIXES or not (suffix or _PACKAGE.match(start))
    # One that is named so and begins otherwise is damaged, and reading it will say so.
    return start[_TAR_MAGIC] in (b"ustar\0", b"ustar ") or content_suffix(path) in SUFFIXES


def whole_package(path: File) -> tuple[io.BytesIO, int]:
    """An office file, which is a zip, with how many bytes its XML has."""
    with open_bytes(path) as file:
        package = io.BytesIO(file.read())
    if package.read(4) == _OLD_OFFICE_START:
        raise Damaged(f"{path} needs a password, or has an older format. Save it again.")
    parts = zipfile.ZipFile(package).infolist()
    check_expansion(path, size_of(path), sum(part.file_size for part in parts))
    package.seek(0)
    return package, sum(part.file_size for part in parts if part.filename.endswith("xml"))


def members(path: File, start: bytes, listener: Listener) -> Iterator[Member]:
    """A zip's in the order of a folder's files, and a tar's in its own."""
    if isinstance(path, Member) and path.depth >= MAX_NESTING:
        raise UserError(
            f"{path} is an archive nested more than {MAX_NESTING} deep, which lm refuses. Unpack "
            "it, or leave it out with --exclude."
        )
    total = Expansion(path, size_of(path)) if isinstance(path, Path) else path.expansion
    is_zip = start.startswith(_ZIP_STARTS) or content_suffix(path) == ".zip"
    read = _zip_members if is_zip else _tar_members
    return read(path, partial(_member, path, total), listener)


def _member(archive: File, total: Expansion, name: str, size: int) -> Member:
    *folders, last = _parts(name) or ["(no name)"]
    return Member(archive, tuple(folders), last, size, _closed, total)


def _closed() -> BinaryIO:
    raise ValueError("The archive is not at this member.")


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _zip_members(
    path: File, member_of: Callable[[str, int], Member], listener: Listener
) -> Iterator[Member]:
    with open_seekable(path) as file:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError, OSError) as error:
            raise damaged(path, error) from None
        entries = [
            entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))
        ]
        check_expansion(path, size_of(path), sum(entry.file_size for entry in entries))
        for entry in sorted(entries, key=lambda entry: _parts(entry.filename)):
            member = member_of(entry.filename, entry.file_size)
            if entry.flag_bits & _ENCRYPTED:
                listener.skipped("files that need a password", str(member))
            elif stat.S_ISLNK(entry.external_attr >> 16):
                listener.skipped("links and special files in archives", str(member))
            else:
                check_expansion(member, 0, member.size)
                member.open = partial(_open_zipped, archive, entry, member)
                yield member


def _open_zipped(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, member: Member) -> BinaryIO:
    # Python lacks Deflate64, and puts no bound on what one block of bzip2 or LZMA becomes.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UserError(
            f"{member} is packed by another method than Deflate. Unpack the archive, and give its "
            "folder."
        )
    try:
        return guarded(member, archive.open(entry))
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, OSError) as error:
        raise damaged(member, error) from None


def _tar_members(
    path: File, member_of: Callable[[str, int], Member], listener: Listener
) -> Iterator[Member]:
    class Header(tarfile.TarInfo):
        """Left to itself, tarfile takes a damaged or missing header for the archive's end."""

        has_ended = False

        @classmethod
        def fromtarfile(cls, tarfile_: tarfile.TarFile) -> Self:
            try:
                header = super().fromtarfile(tarfile_)
            except tarfile.HeaderError as error:
                is_end = isinstance(error, vars(tarfile)["EOFHeaderError"])
                if not (is_end or cls.has_ended):
                    raise damaged(path, error) from None
                cls.has_ended = True
                raise
            cls.has_ended = False
            return header

    with open_bytes(path) as file:
        try:
            # Zeros are read past, since archives are joined with `cat`.
            options: Any = {"tarinfo": Header, "ignore_zeros": True, "bufsize": 1 << 16}
            with tarfile.open(fileobj=file, mode="r|", **options) as archive:
                while entry := archive.next():
                    vars(archive)["members"].clear()  # or it would hold every header
                    member = member_of(entry.name, entry.size)
                    if entry.isreg():
                        check_expansion(member, 0, member.size)
                        with rewindable(guarded(member, archive.extractfile(entry))) as member.open:
                            yield member
                    elif not entry.isdir():
                        listener.skipped("links and special files in archives", str(member))
        except tarfile.TarError as error:
            raise damaged(path, error) from None
