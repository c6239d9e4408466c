"""Opening text as people save it: in any common encoding, with any line ending."""

import codecs
import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import TextIO

from lm.errors import UserError
from lm.ingest.readers.compression import open_bytes
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import LONGEST_ROW, STRICT, BrokenRow, Listener, too_long

BLOCK = 1 << 20
SHORT_FILE = 1 << 16
SAMPLE = 8192  # the bytes that tell a file's kind, or its encoding

_CONTROLS = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])
_ESCAPE = 0x1B  # with which some encodings shift to another script
_NOT_ASCII = re.compile(rb"(?m)^.*[\x1b\x80-\xff].*")
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!\x1a", *_PICTURES)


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

    def blocks() -> Iterator[bytes]:
        with open_bytes(path) as file:
            yield from iter(lambda: file.read(BLOCK), b"")

    return _encoding(blocks, str(path), named, listener)


def decode(data: bytes, place: str, named: str | None, listener: Listener) -> str:
    """For a part of a file, such as one mail. If it cannot be decoded, the others still can."""
    try:
        text = data.decode(_encoding(lambda: iter([data]), place, named, listener))
    except UnicodeError:
        raise BrokenRow(f"{place} is not valid {named or 'text in its encoding'}.") from None
    except UserError as error:
        raise BrokenRow(str(error)) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_shifting(encoding: str | None) -> bool:
    """Whether it spells other scripts in ASCII, and so passes for UTF-8."""
    if not encoding:
        return False
    return codecs.lookup(encoding).name.startswith(("iso2022", "hz", "utf-7"))


def _encoding(
    blocks: Callable[[], Iterator[bytes]], place: str, named: str | None, listener: Listener
) -> str:
    start = next(blocks(), b"")[:SAMPLE]
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        deque(blocks(), maxlen=0)  # Damage must show now, while the file can still be skipped.
        return marked
    if named and is_shifting(named) and b"\0" not in start and all(map(bytes.isascii, blocks())):
        return named
    if _is_binary(start):
        return _wide_encoding(start, place, named, listener)
    line = _first_line_not_utf8(blocks())
    if line is None and not (start.isascii() and _ESCAPE in start and not named):
        return "utf-8"
    if named:
        return named
    from chardetng_py import detect  # Firefox's detector

    found = chain.from_iterable(
        _NOT_ASCII.findall(b) for b in blocks() if _ESCAPE in b or not b.isascii()
    )
    sample = b"\n".join(islice(found, 1000))
    guess = codecs.lookup(detect(sample, allow_utf8=line is None).replace("windows-", "cp")).name
    if guess == "utf-8":
        return guess
    # Its other answers are often wrong for short texts, so they are only offered.
    is_western = sample.decode(guess, "replace") == sample.decode("cp1252", "ignore")
    is_partly_utf8 = not all(block.decode("utf-8", "ignore").isascii() for block in blocks())
    if line is None or (is_western and not is_partly_utf8):
        if line is not None:
            guess = "cp1252"
        listener.guessed(guess, place)
        return guess
    example = f"It may be {guess}" if guess != "cp1252" else "It may be a mix of several"
    raise UserError(
        f"{place}, line {line}: this is not UTF-8, and its encoding is ambiguous. {example}. Save "
        "it as UTF-8, or name its encoding with --encoding."
    )


def _wide_encoding(start: bytes, place: str, named: str | None, listener: Listener) -> str:
    """What looks binary may be UTF-16 with no mark, in which Latin letters have a zero byte."""
    from charset_normalizer import from_bytes

    if not start.startswith(_BINARY_STARTS):
        if named and "a".encode(named).count(0) in (1, 3):
            return named
        guess = from_bytes(start, cp_isolation=["utf_16_le", "utf_16_be"]).best()
        if guess and re.search("[ \n]", str(guess)):  # Any few bytes spell something in UTF-16.
            listener.guessed(guess.encoding, place)
            return guess.encoding
    raise BinaryFile(f"{place} is not text: it is binary, or holds control bytes.")


def _is_binary(head: bytes) -> bool:
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return 0 in head or controls > max(2, len(head) // 50) or head.startswith(_BINARY_STARTS)


def _first_line_not_utf8(blocks: Iterator[bytes]) -> int | None:
    line = 1
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for block in blocks:
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None
