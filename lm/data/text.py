"""Opening text as people save it: in any common encoding, with any line ending."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from lm.data.compression import open_bytes
from lm.errors import UserError

BLOCK = 1 << 20
SHORT_FILE = 1 << 16
HEAD = 8192  # the bytes that tell a file's kind

_MARKS = {  # UTF-32's mark begins with UTF-16's, so it goes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROLS = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
# What other 8-bit encodings look like when read as Windows-1252: long runs of accents, a symbol
# or an accented capital inside a word, and letters that Western text hardly has.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[a-z][€‚ƒ„†‡ˆ‰‹›˜¡-¬¯-³µ¶¸-¿×÷][a-z]|[a-z][À-ÖØ-ÞŠŒŽŸ]|[a-z][‚ƒˆ˜]"
)


class BinaryFile(UserError):
    """A file that holds no text."""


def read_short_text(path: Path) -> str | None:
    """The text of a small, plain UTF-8 file, read once: the common case, in a folder of many."""
    with open_bytes(path) as file:
        data = file.read(SHORT_FILE + 1)
    if len(data) > SHORT_FILE or data.startswith(codecs.BOM_UTF8) or _is_binary(data[:HEAD]):
        return None
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, detected: str | None = None
) -> Iterator[TextIO]:
    """The file's text, with LF line endings and no byte-order mark.

    `encoding` says how to read files that are neither marked nor valid UTF-8, so one folder may
    mix those with others. `detected` spares a pass to whoever has called `detect_encoding`.
    """
    chosen = detected or detect_encoding(path, encoding)
    with io.TextIOWrapper(open_bytes(path), encoding=chosen, newline=None) as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            advice = "name another" if chosen == encoding else "name its encoding"
            raise UserError(
                f"{path} is not valid {chosen} ({error.reason}). Repair it, or {advice} with "
                "--encoding."
            ) from None


def check_encoding(name: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name or "utf-8")
    except LookupError:
        raise UserError(f"{name} is no known encoding. Try cp1252 or shift_jis.") from None


def detect_encoding(path: Path, fallback: str | None = None) -> str:
    check_encoding(fallback)
    with open_bytes(path) as file:
        head = file.read(HEAD)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if not head.startswith(_BINARY_STARTS) and (wide := _unmarked_utf16(head, fallback)):
        return wide
    if _is_binary(head):
        raise BinaryFile(f"{path} is not text: it is binary, or holds NUL or control bytes.")

    if _is_utf8(path):
        return "utf-8"
    if fallback is not None:
        return fallback
    first_bad_line, has_utf8 = _scan_utf8(path)
    if not has_utf8 and _is_western(path):
        return "cp1252"
    raise UserError(
        f"{path}, line {first_bad_line}: this is not UTF-8, and the file's encoding is ambiguous. "
        "Save it as UTF-8, or name it with --encoding (such as cp1252, cp1251 or shift_jis)."
    )


def _is_binary(head: bytes) -> bool:
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return b"\0" in head or controls > max(2, len(head) // 50) or head.startswith(_BINARY_STARTS)


def _unmarked_utf16(head: bytes, named: str | None) -> str | None:
    """In UTF-16, spaces and Latin letters have a zero byte, always on the same side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if named and codecs.lookup(named).name in ("utf-16-le", "utf-16-be") and even + odd:
        return named
    if max(even, odd) <= max(len(head) // 40, 10 * min(even, odd)):
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\x00-\x08\x0e-\x19]", text) else encoding


def _is_utf8(path: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with open_bytes(path) as file, suppress(UnicodeDecodeError):
        while block := file.read(SHORT_FILE):
            decoder.decode(block)
        return not decoder.decode(b"", final=True)
    return False


def _scan_utf8(path: Path) -> tuple[int | None, bool]:
    """The first line that is not UTF-8, if any, and whether any non-ASCII text is."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    first_bad_line, has_utf8, line = None, False, 1
    with open_bytes(path) as file:
        while True:
            block = file.read(BLOCK)
            text = decoder.decode(block, final=not block)
            if not text.isascii():
                has_utf8 = has_utf8 or bool(re.search("[^\0-\x7f\udc80-\udcff]", text))
                try:
                    text.encode()
                except UnicodeEncodeError as bad:
                    first_bad_line = first_bad_line or line + text.count("\n", 0, bad.start)
            line += text.count("\n")
            if not block:
                return first_bad_line, has_utf8


def _is_western(path: Path) -> bool:
    with open_bytes(path) as file:
        while block := file.read(BLOCK):
            text = block.decode("cp1252", "replace")
            if "\ufffd" in text or _NOT_WESTERN.search(text):
                return False
    return True
