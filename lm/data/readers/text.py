"""Opening text as people save it: in any common encoding, with any line ending."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TextIO

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from lm.data.readers.compression import open_bytes
from lm.data.readers.members import File
from lm.data.readers.rows import LONGEST_ROW, STRICT, Listener, too_long
from lm.errors import UserError

BLOCK = 1 << 20
SHORT_FILE = 1 << 16
SAMPLE = 8192  # the bytes that tell a file's kind, or its encoding

_CONTROLS = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])
_ESCAPE = 0x1B  # with which some encodings shift to another script
_NOT_UTF8 = re.compile(".{0,80}[\udc80-\udcff].*")  # as "surrogateescape" decodes such a byte
OTHER_ARCHIVES = (b"7z\xbc\xaf", b"Rar!\x1a")
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", *OTHER_ARCHIVES, *_PICTURES)


class BinaryFile(UserError):
    """A file that holds no text."""


def short_text(data: bytes) -> str | None:
    """From the start of a small, plain UTF-8 file: the common case, in a folder of many."""
    if len(data) > SHORT_FILE or _is_binary(data[:SAMPLE]) or _ESCAPE in data:
        return None
    try:
        text = data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@contextmanager
def open_text(path: File, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    """The file's text, with no byte-order mark, and by default with LF line endings."""
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding=encoding, newline=newline)
        except UnicodeError as error:
            raise UserError(
                f"{path} is not valid {encoding} ({getattr(error, 'reason', error)}). Repair it, "
                "or name its encoding with --encoding."
            ) from None


def bounded_lines(path: File, file: TextIO, start: str = "") -> Iterator[str]:
    """The lines of `start`, which was read from the file already, and of the rest."""
    if not start.endswith("\n"):
        start += file.readline(LONGEST_ROW + 2)
    lines = chain(io.StringIO(start), iter(lambda: file.readline(LONGEST_ROW + 2), ""))
    for number, line in enumerate(lines, start=1):
        if len(line) > LONGEST_ROW + 1:
            raise too_long(f"{path}, line {number}")
        if line != "\x1a":  # DOS's end-of-file mark
            yield line.removeprefix("\ufeff")  # Joined files keep each part's byte-order mark.


def aligned_lines(path: File, encoding: str) -> Iterator[str]:
    """Where lines end in LF, a stray CR within one is a space, or all later pairs would shift."""
    with open_text(path, encoding, "") as file:
        start = file.read(SAMPLE)
    ends_in_cr = start.rstrip().count("\r") - start.count("\r\n") > start.count("\n")
    with open_text(path, encoding, None if ends_in_cr else "\n") as file:
        yield from (line.rstrip("\r\n").replace("\r", " ") for line in bounded_lines(path, file))


def check_encoding(name: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name or "utf-8")
    except LookupError:
        raise UserError(f"{name} is no known encoding. Try cp1252 or shift_jis.") from None


def find_encoding(path: File, named: str | None = None, listener: Listener = STRICT) -> str:
    """`named` is for files that are neither marked nor UTF-8, so one folder may mix all three."""
    check_encoding(named)
    with open_bytes(path) as file:
        sample = file.read(SAMPLE)
    if (marked := identify_sig_or_bom(sample)[0]) in ("utf_8", "utf_16", "utf_32"):
        return "utf-8-sig" if marked == "utf_8" else marked
    if sample.isascii() and (shifting := _shifting_encoding(path, named, sample, listener)):
        return shifting
    if _is_binary(sample):  # or UTF-16, in which Latin letters have a zero byte
        candidates = [] if sample.startswith(_BINARY_STARTS) else ["utf_16_le", "utf_16_be"]
        if candidates and named and "a".encode(named).count(0) == 1:
            return named
        error: UserError = BinaryFile(f"{path} is not text: it is binary, or holds control bytes.")
    else:
        line, sample, is_partly_utf8 = _first_not_utf8(path)
        if not sample or named:
            return named if sample and named else "utf-8"
        candidates = [] if is_partly_utf8 else ["cp1252"]
        error = UserError(
            f"{path}, line {line}: this is not UTF-8, and the file's encoding is ambiguous. Save "
            "it as UTF-8, or name it with --encoding (such as cp1252, cp1251 or shift_jis)."
        )
    guess = candidates and from_bytes(sample, cp_isolation=candidates).best()
    if not guess:
        raise error
    listener.guessed(guess.encoding, str(path))
    return guess.encoding


def is_shifting(encoding: str | None) -> bool:
    """Whether it spells other scripts in ASCII, and so passes for UTF-8."""
    return bool(encoding) and codecs.lookup(encoding or "").name.startswith(
        ("iso2022", "hz", "utf-7")
    )


def _shifting_encoding(
    path: File, named: str | None, sample: bytes, listener: Listener
) -> str | None:
    is_japanese = not named and b"\x1b$B" in sample
    if not (is_japanese or is_shifting(named)) or b"\0" in sample:
        return None
    with open_bytes(path) as file:
        if not all(block.isascii() for block in iter(lambda: file.read(BLOCK), b"")):
            return None
    if is_japanese:
        listener.guessed("iso2022_jp", str(path))
    return named or "iso2022_jp"


def _is_binary(head: bytes) -> bool:
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return b"\0" in head or controls > max(2, len(head) // 50) or head.startswith(_BINARY_STARTS)


def _first_not_utf8(path: File) -> tuple[int, bytes, bool]:
    """Its line, a sample of such lines, and whether other parts are UTF-8 beyond ASCII."""
    line, sample, has_utf8 = 1, "", False
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape")
        while block := text.read(SHORT_FILE):
            valid = block.encode("utf-8", "ignore")
            has_utf8 |= not valid.isascii()
            if not sample and len(valid) < len(block.encode("utf-8", "replace")):
                line += block.count("\n", 0, next(_NOT_UTF8.finditer(block)).start())
                sample = "\n".join(_NOT_UTF8.findall(block))[:SAMPLE]
            line += 0 if sample else block.count("\n")
    return line, sample.encode("utf-8", "surrogateescape"), has_utf8
