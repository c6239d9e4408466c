"""What kind of file this is, where it is neither plain text nor a table."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lm.ingest.readers import containers, extraction
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import ReadOptions
from lm.ingest.readers.text import SAMPLE


class FileKind(NamedTuple):
    name: str
    suffixes: str
    start: bytes  # a pattern for its first bytes, which holds whatever its name is
    read: Callable[[File, ReadOptions], Iterator[extraction.ExtractedText]] | None = None
    way_on: str = "add --no-extract"  # if there is no `read`
    is_markup: bool = False  # --no-extract reads it as it is.
    is_binary: bool = False  # --no-extract leaves it out.


_PROLOG = rb"(?:<\?xml.*?>\s*)?(?><!--.*?-->\s*)*"
_HTML = _PROLOG + rb"(?i:<(?:!doctype\s+)?html|<head>|<meta\s)"
_MAIL = (
    rb"(?:(?:[\w-]++:|[ \t])[^\r\n]*+(?>\r\n|\r|\n))*?"
    rb"(?i:MIME-Version: 1|Content-Transfer-Encoding:|Received: (?:from|by) )"
)
_MAILBOX = containers.NEXT_MESSAGE.pattern + rb"[^\r\n]*[\r\n]+[\w-]+: "
_NOTEBOOK = rb'\{\s*"cells":\s*\[\s*\{.{0,999}?"cell_type"'
_WORD = rb"PK\x03.*word/(?:_rels/|document)"
_ODT = rb"PK.{28}mimetypeapplication/vnd\.oasis\.opendocument\.text"

JSON_FILES = FileKind("JSON files with no table of text", "", b"", is_markup=True)
_XML = FileKind("XML files", ".xml .rss .atom .fb2 .fodt .enex", rb"<\?xml", is_markup=True)
_ONE_MAIL = FileKind("mail", ".eml .mht .mhtml", _MAIL, containers.mail_texts)
KINDS = (
    FileKind("web pages", ".html .htm .xhtml .shtml", _HTML, extraction.page_texts, is_markup=True),
    FileKind("PDFs", ".pdf", rb"%PDF-", extraction.pdf_texts, is_binary=True),
    FileKind("Word files", ".docx .docm", _WORD, extraction.word_texts, is_binary=True),
    FileKind("OpenDocument texts", ".odt", _ODT, extraction.odt_texts, is_binary=True),
    FileKind("RTF files", ".rtf", rb"\{\\rtf", extraction.rtf_texts),
    FileKind("notebooks", ".ipynb", _NOTEBOOK, containers.notebook_texts),
    _ONE_MAIL,
    FileKind("mailboxes", ".mbox .mbx", _MAILBOX, containers.mailbox_texts),
    FileKind("web crawls", ".warc .wet", rb"WARC/\d\.\d+\r?\n", containers.crawl_texts),
    FileKind("WikiExtractor's files", "", rb'<doc id="', containers.wiki_texts),
    FileKind("wiki dumps", "", _PROLOG + b"<mediawiki", way_on="run WikiExtractor", is_markup=True),
    FileKind("SVG pictures", ".svg .svgz", _PROLOG + rb"<(?:!DOCTYPE )?svg", is_markup=True),
    _XML,
    FileKind("style sheets and scripts", ".css .js .mjs .map", b"", is_markup=True),
    FileKind(
        "e-books, slides and other office files",
        ".epub .mobi .azw3 .doc .pages .ppt .pptx .odp .xls .xlsb .ods .numbers .emlx",
        rb"PK.{28}mimetype",
        way_on="save them as text, .docx, .xlsx or CSV",
    ),
    FileKind("PostScript files", ".ps .eps", rb"%!PS", way_on="save them as PDF"),
    FileKind("calendars and contacts", ".ics .vcf", rb"BEGIN:VCA[LR]", way_on="save them as CSV"),
    FileKind("7z and RAR archives", "", rb"7z\xbc\xaf|Rar!\x1a", way_on="unpack them"),
)
_BY_SUFFIX = {suffix: kind for kind in KINDS for suffix in kind.suffixes.split()}
_BY_START = [kind for kind in KINDS if kind.start]
_STARTS = re.compile(
    rb"(?s)(?:\xef\xbb\xbf)?\s*+(?:%b)" % b"|".join(b"(%b)" % kind.start for kind in _BY_START)
)
_PROSE = re.compile(rb"\s*+(?!From )[A-Za-z]++[ ,]")
_MAY_QUOTE_ANYTHING = (".md", ".markdown", ".rst", ".patch", ".diff")


def kind_of(suffix: str, start: bytes) -> FileKind | None:
    """The content comes first, since a .doc may be RTF, and a download may be an error page."""
    by_name = _BY_SUFFIX.get(suffix)
    if _PROSE.match(start):  # This is most files, and is far quicker to tell.
        return by_name
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        start = start[:SAMPLE].decode("utf-16", "ignore").encode()
    if suffix in _MAY_QUOTE_ANYTHING or not (found := _STARTS.match(start, 0, SAMPLE)):
        return by_name
    assert found.lastindex is not None
    kind = _BY_START[found.lastindex - 1]  # Each kind has a group of its own.
    # XHTML begins as any XML does, and a mailbox may lack its first line.
    return by_name if by_name and by_name.read and kind in (_XML, _ONE_MAIL) else kind
