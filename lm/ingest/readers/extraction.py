"""The text of a file that is one document: a web page, a PDF, or a word processor's file."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from lm.ingest.readers.archives import whole_package
from lm.ingest.readers.compression import open_bytes, open_seekable
from lm.ingest.readers.members import File
from lm.ingest.readers.pages import visible_text
from lm.ingest.readers.rows import BrokenRow, ReadOptions
from lm.ingest.readers.text import SAMPLE, find_encoding, open_text

LONGEST_PAGE = 64_000_000  # characters or bytes of markup, which is parsed in memory
_DECLARED = re.compile(rb"""(?i)<(?:meta|\?xml)[^>]*(?:charset|encoding)\s*=\s*["']?([\w-]+)""")


class ExtractedText(NamedTuple):
    text: str
    place: str


def page_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    with open_bytes(path) as file:
        declared = declared_encoding(file.read(SAMPLE))
    page = read_markup(path, options._replace(encoding=options.encoding or declared))
    yield ExtractedText(visible_text(page), str(path))


def word_texts(path: File, _: ReadOptions) -> Iterator[ExtractedText]:
    import mammoth

    # Its plain text would lack the footnotes.
    page = mammoth.convert_to_html(_package(path), convert_image=lambda _: []).value
    yield ExtractedText(visible_text(page, has_furniture=False), str(path))


def odt_texts(path: File, _: ReadOptions) -> Iterator[ExtractedText]:
    from odfdo import NEXT_SIBLING, Document, Paragraph

    document = Document(_package(path))
    for heading in document.body.headers:
        # Without this, it would run into the next paragraph.
        heading.insert(Paragraph(), xmlposition=NEXT_SIBLING)
    yield ExtractedText(document.get_formatted_text().strip(), str(path))


def rtf_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    from striprtf.striprtf import rtf_to_text

    markup = read_markup(path, options).strip("\0 \n\x1a")
    if not (markup.startswith("{\\rtf") and markup.endswith("}")):
        raise ValueError("it does not begin or end as RTF does")
    yield ExtractedText(rtf_to_text(markup).strip(), str(path))


def pdf_texts(path: File, options: ReadOptions) -> Iterator[ExtractedText]:
    import pypdfium2

    logging.getLogger("pypdfium2").setLevel(logging.ERROR)
    pages = []
    with open_seekable(path) as file, closing(pypdfium2.PdfDocument(file)) as document:
        for page in document:
            with closing(page), closing(page.get_textpage()) as text:
                # PDFium marks a hyphen that only breaks a word across two lines.
                words = re.sub("[\x02\ufffe]", "", text.get_text_range())
                pages.append(words.replace("\r\n", "\n").strip())
    if not any(pages):
        options.listener.skipped("PDFs with no text, such as scans, which need OCR", str(path))
        return
    for number in (n for n, page in enumerate(pages, start=1) if not page):
        options.listener.skipped("PDF pages with no text, such as scans", f"{path}, page {number}")
    yield ExtractedText("\n\n".join(filter(None, pages)), str(path))


def read_markup(path: File, options: ReadOptions) -> str:
    with open_text(path, find_encoding(path, options.encoding, options.listener)) as file:
        markup = file.read(LONGEST_PAGE + 1)
    check_length(path, len(markup))
    return markup


def declared_encoding(page: bytes, charset: str | None = None) -> str | None:
    """That of a header's `charset`, or else the page's own. As in a browser, Latin-1 is cp1252."""
    if not charset and (found := _DECLARED.search(page[:SAMPLE])):
        charset = found[1].decode()
    try:
        name = codecs.lookup(charset or "").name
        b"a".decode(name, "ignore")  # which refuses a codec that is not for text
    except (LookupError, ValueError):
        return None
    if name.startswith("utf-8") or (name.startswith("utf") and b"\0" not in page[:SAMPLE]):
        return None
    return {"iso8859-1": "cp1252", "ascii": None, "gb2312": "gb18030"}.get(name, name)


def check_length(place: File | str, length: int) -> None:
    if length > LONGEST_PAGE:
        raise BrokenRow(f"{place}: it has over {LONGEST_PAGE:,} characters of markup, the limit.")


def _package(path: File) -> io.BytesIO:
    package, markup_bytes = whole_package(path)
    check_length(path, markup_bytes)
    return package
