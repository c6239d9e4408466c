"""The text of web pages, PDFs and Word files, for `--extract`."""

import html
import io
import logging
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Literal

from lm.data.readers.compression import content_suffix, open_seekable
from lm.data.readers.members import File, check_expansion, size_of
from lm.data.readers.rows import BrokenRow, Listener
from lm.data.readers.text import SAMPLE, check_encoding, find_encoding, open_text
from lm.errors import UserError

Kind = Literal["HTML", "PDF", "Word"]
LONGEST_PAGE = 64_000_000  # characters of HTML, or bytes of a Word file's XML
_HTML_START = re.compile(rb"(?is)\W{0,3}\s*(<\?xml.*?>\s*)?(<!--.*?-->\s*)*<(!doctype\s+)?html")
_DECLARED = re.compile(rb"""(?i)<(?:meta|\?xml)[^>]*(?:charset|encoding)\s*=\s*["']?([\w-]+)""")
_NOT_CONTENT = (
    "//title | //script | //style | //noscript | //template | //nav | //svg | //select"
    " | //*[@role='navigation' or (@hidden and @hidden!='until-found')]"
    " | //*[contains(@class, 'mw-editsection')]"
)
# Drawn in columns, a table is mostly spaces. inscriptis runs the others together, or hides them.
_BLOCKS = (
    *("table", "tr", "caption", "head", "dl", "dt", "dd", "details", "summary", "section"),
    *("article", "aside", "header", "footer", "figure", "figcaption", "address", "fieldset"),
)


def check_installed() -> None:
    if not all(map(find_spec, ("inscriptis", "mammoth", "pypdfium2"))):
        raise UserError(
            "--extract needs an extra: make install EXTRAS=extract, or pip install inscriptis "
            "mammoth pypdfium2."
        )


def kind_of(path: File, start: bytes) -> Kind | None:
    suffix = content_suffix(path)
    if start.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in start[:1024]):
        return "PDF"
    if start.startswith(b"PK") and (
        suffix in (".docx", ".docm") or b"word/_rels/" in start[:SAMPLE]
    ):
        return "Word"
    is_page = suffix in (".html", ".htm", ".xhtml") or _HTML_START.match(start[:256])
    return "HTML" if is_page else None


def extract(path: File, kind: Kind, start: bytes, encoding: str | None, listener: Listener) -> str:
    if kind == "HTML":
        with open_text(path, find_encoding(path, encoding or _declared(start), listener)) as file:
            page = file.read(LONGEST_PAGE + 1)
        _check_length(path, len(page))
        with _reading(path, kind):
            return _visible_text(page)
    with open_seekable(path) as file, _reading(path, kind):
        if kind == "PDF":
            return _pdf_text(path, file, listener)
        import mammoth

        parts = [part for part in zipfile.ZipFile(file).infolist() if part.filename.endswith("xml")]
        check_expansion(path, size_of(path), size := sum(part.file_size for part in parts))
        _check_length(path, size)
        file.seek(0)
        whole = io.BytesIO(file.read())  # It wants a file with a name, or one with none at all.
        # Its plain text would lack the footnotes.
        return _visible_text(mammoth.convert_to_html(whole, convert_image=lambda _: []).value)


def _visible_text(page: str) -> str:
    """Without menus and scripts; and where a page marks its main part, that alone."""
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig

    # libxml2 would stop at the first page's end, and drop the code in a wiki's CDATA.
    page = re.sub(r"(?i)</(html|body)\s*>", "", page)
    page = re.sub(
        r"(?s)<!\[CDATA\[(.*?)(\]\]>|$)", lambda m: f"<pre>{html.escape(m[1])}</pre>", page
    )
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True)
    root = lxml.etree.fromstring(page.encode(), parser) if page.strip() else None
    if root is None:
        return ""
    for element in root.xpath(_NOT_CONTENT):
        if element is not root:
            element.drop_tree()
    for cell in list(root.iter("td", "th")):
        if [child.tag for child in cell] == ["p"]:
            cell[0].tag = "span"
        cell.tag, cell.tail = "span", " | " if cell.getnext() is not None else cell.tail
    for power in root.iter("sup"):
        if re.fullmatch(r"[-−+]?\d+|[a-z]", power.text or "") and not len(power):
            power.text = f"^{power.text}"
    for block in list(root.iter(*_BLOCKS)):
        block.tag = "div"
    main = root.xpath("//main")
    root = main[0] if len(main) == 1 and main[0].text_content().strip() else root
    text = Inscriptis(root, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)[ \t]+$", "", text)).strip()


def _pdf_text(path: File, file: object, listener: Listener) -> str:
    import pypdfium2

    pages = []
    with closing(pypdfium2.PdfDocument(file)) as document:
        for page in document:
            with closing(page), closing(page.get_textpage()) as text:
                # PDFium marks a hyphen that only breaks a word across two lines.
                words = re.sub("[\x02\ufffe]", "", text.get_text_range())
                pages.append(words.replace("\r\n", "\n").strip())
    if any(pages):
        for number in (n for n, page in enumerate(pages, start=1) if not page):
            listener.skipped("PDF pages with no text, such as scans", f"{path}, page {number}")
    return "\n\n".join(filter(None, pages))


def _declared(start: bytes) -> str | None:
    """The encoding that a page names. As in a browser, Latin-1 means Windows-1252."""
    found = _DECLARED.search(start[:SAMPLE])
    name = found[1].decode().lower() if found else ""
    try:
        check_encoding(name)
    except UserError:
        return None
    if name in ("iso-8859-1", "latin1", "us-ascii"):
        return "cp1252"
    return name if name and not name.startswith("utf") else None


def _check_length(path: File, length: int) -> None:
    if length > LONGEST_PAGE:
        raise BrokenRow(f"{path}: it has over {LONGEST_PAGE:,} characters of markup, the limit.")


@contextmanager
def _reading(path: File, kind: Kind) -> Iterator[None]:
    logging.getLogger("pypdfium2").setLevel(logging.ERROR)
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise BrokenRow(f"{path}: this {kind} file cannot be read ({error!s:.100}).") from None
