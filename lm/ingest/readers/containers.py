"""The text in files that wrap it with pictures and records: notebooks, mail and web crawls."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from lm.ingest.readers.compression import damaged, open_bytes, reading
from lm.ingest.readers.extraction import (
    LONGEST_PAGE,
    ExtractedText,
    check_length,
    declared_encoding,
    read_markup,
)
from lm.ingest.readers.members import File
from lm.ingest.readers.pages import visible_text
from lm.ingest.readers.rows import BrokenRow, ReadOptions
from lm.ingest.readers.text import bounded_lines, decode, find_encoding, open_text

_PAGES = ("text/html", "application/xhtml+xml")
NEXT_MESSAGE = re.compile(rb"From (?:\S*@|-\s|MAILER-DAEMON|\S+ [^\n]*\d\d:\d\d[^\n]* \d{4})")


def notebook_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    """Its cells, without their outputs. Before version 4, cells were kept in worksheets."""
    notebook = json.loads(read_markup(path, options))
    cells = [cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]]
    sources = ("".join(cell.get("source") or cell.get("input", "")).strip("\n") for cell in cells)
    yield ExtractedText("\n\n".join(filter(None, sources)), str(path))


def mail_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    with open_bytes(path) as file:
        data = file.read(LONGEST_PAGE + 1)
    check_length(path, len(data))
    yield from _message(data, str(path), options)


def mailbox_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    """Python's `mailbox` takes only a path, and this file may be compressed or in an archive."""
    message = bytearray()
    number = 1
    with open_text(path, "latin-1") as file:  # which keeps each byte, and takes any line ending
        while True:
            line = file.readline(LONGEST_PAGE).encode("latin-1").removeprefix(codecs.BOM_UTF8)
            if (not line or NEXT_MESSAGE.match(line)) and message.strip():
                yield from _message(bytes(message), f"{path}, message {number}", options)
                message.clear()
                number += 1
            if not line:
                return
            message += re.sub(rb"^>(>*From )", rb"\1", line) if line.startswith(b">") else line
            check_length(f"{path}, message {number}", len(message))


def crawl_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    import email

    from warcio.archiveiterator import ArchiveIterator

    with open_bytes(path) as file:
        for number, record in enumerate(records := ArchiveIterator(file), start=1):
            place = f"{path}, record {number}"
            headers = record.http_headers or record.rec_headers
            content = email.message_from_string(f"Content-Type: {headers['Content-Type']}")
            is_found = not record.http_headers or headers.get_statuscode() == "200"
            is_content = record.rec_type in ("response", "resource", "conversion")
            is_text = is_found and content.get_content_type() in (*_PAGES, "text/plain")
            data = record.content_stream().read(LONGEST_PAGE + 1) if is_content and is_text else b""
            records.read_to_end()
            if record.length is None or record.raw_stream.limit or records.err_count:
                raise damaged(path, f"record {number} is not as long as it says")
            if is_content and is_text:
                try:
                    check_length(place, len(data))
                    with reading(place):
                        text = _part_text(content, data, place, options)
                except BrokenRow as error:
                    options.listener.broken(error)
                else:
                    yield ExtractedText(text, place)
            elif is_content:
                options.listener.skipped("records in web crawls that are no pages", place)


def wiki_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    """WikiExtractor writes each article between a line `<doc ...>` and a line `</doc>`."""
    article: list[str] = []
    with open_text(path, find_encoding(path, options.encoding, options.listener)) as file:
        for number, line in enumerate(bounded_lines(path, file), start=1):
            if line.strip() == "</doc>":
                yield ExtractedText(
                    "".join(article).strip(), f"{path}, line {number - len(article)}"
                )
                article.clear()
            elif not line.startswith("<doc id="):
                article.append(line)
    if "".join(article).strip():
        raise damaged(path, "its last article has no end")


def _message(data: bytes, place: str, options: ReadOptions) -> Iterator[ExtractedText]:
    """A mail's subject and body. A saved page is a message too, whose subject is its title."""
    import email.policy

    try:
        with reading(place):
            data = data.removeprefix(codecs.BOM_UTF8).lstrip()
            message = email.message_from_bytes(data, policy=email.policy.default)
            if not message.keys():
                raise ValueError("it has no headers")
            sender = message.get("From", "")
            is_page = "Snapshot-Content-Location" in message or "Saved by" in sender
            subject = "" if is_page else str(message.get("Subject", ""))
            parts = [subject, *_body(message, place, options)]
    except BrokenRow as error:
        options.listener.broken(error)
    else:
        yield ExtractedText("\n\n".join(filter(None, parts)), place)


def _body(part: Any, place: str, options: ReadOptions) -> Iterator[str]:
    kind = part.get_content_type()
    if kind in ("multipart/alternative", "multipart/related"):
        # Some senders leave the plain version empty.
        versions = filter(None, (part.get_body((form,)) for form in ("plain", "html")))
        texts = ("".join(_body(version, place, options)) for version in versions)
        yield next(filter(None, texts), "")
    elif part.is_multipart() and not part.is_attachment():
        for inner in part.get_payload():
            yield from _body(inner, place, options)
    elif kind in (*_PAGES, "text/plain") and not part.is_attachment():
        yield _part_text(part, part.get_payload(decode=True), place, options)
    else:
        options.listener.skipped("attachments", f"{place}, {part.get_filename() or kind}")


def _part_text(part: Any, data: bytes, place: str, options: ReadOptions) -> str:
    declared = declared_encoding(data, part.get_content_charset())
    text = decode(data, place, declared or options.encoding, options.listener)
    return visible_text(text) if part.get_content_type() in _PAGES else text.strip()
