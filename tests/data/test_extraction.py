import base64
import gzip
import io
import json
import mailbox
import random
from email.message import EmailMessage
from pathlib import Path

import numpy as np
import odfdo
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from lm.errors import UserError
from lm.ingest.sources import contents
from tests.data.test_archives import zipped
from tests.helpers import prepare, prose, texts_of, write, write_rows

PAGE = """<!DOCTYPE html><html><head><meta charset="{}"><title>Tab</title></head>
<body><style>p {{}}</style>
<nav><a href="/">Home</a></nav><script>var a = "<p>";</script><!-- unseen -->
<h1>Мельник &amp; co</h1><p>One <b>bo</b>ld
word.</p><pre>if a:
    b</pre><table><tr><td>cell</td><td>next</td></tr></table></body></html>"""
TEXT = "Мельник & co\n\nOne bold word.\n\nif a:\n    b\ncell | next"


def pdf(*pages):
    with PdfPages(data := io.BytesIO()) as file:
        for words in pages:
            figure = Figure()
            figure.text(0.1, 0.5, words) if words else figure.figimage(np.eye(9))
            file.savefig(figure)
    return data.getvalue()


def word(body):
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    xml = f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'
    return zipped({"word/document.xml": xml})


def run(text, tag="t"):
    return f"<w:r><w:{tag}>{text}</w:{tag}></w:r>"


@pytest.mark.parametrize("name", ["a.html", "Main_Page"])
@pytest.mark.parametrize("encoding", ["utf-8", "windows-1251", "utf-8-sig"])
def test_a_page_gives_what_a_reader_sees(name, encoding):
    path = write(name, PAGE.format(encoding.removesuffix("-sig")).encode(encoding))
    assert texts_of(prepare(path)) == [TEXT]


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<dl><dt>A<dd>B</dl><details><summary>C</summary>D</details><section>E", "A\nB\nC\nD\nE"),
        (
            "10<sup>3</sup> <button>Save</button> <b hidden=until-found>x</b><b hidden>y",
            "10^3 Save x",
        ),
        ("<html><body>One</body></html><p>Two", "One\n\nTwo"),
        ("<meta charset=utf-8><title>T</title><article>Words</article>", "Words"),
        (
            "<h2>Steps<span class=mw-editsection>[edit]</span></h2><![CDATA[a < b]]>",
            "Steps\n\na < b",
        ),
        ("<table><tr><td><p>Name</p><td><p>Role</p></table>", "Name | Role"),
        ("<pre><code><span>a</span>\n  <span>b</span><br>c</code></pre>", "a\n  b\nc"),
        ("<table><tr><td>a<td><td>c</table>", "a | | c"),
        ("<table><tr><td><td>Only a layout<td></table>", "Only a layout"),
        ('<head><script src="a.js"/><title/></head><p>XHTML</p>', "XHTML"),
        (
            "<header>Boats</header><main>For hire.</main>"
            + "<p>Most of the words on this page stand outside its main part.</p>",
            "Boats\nFor hire.\n\nMost of the words on this page stand outside its main part.",
        ),
        ("<h1>Title</h1><main><p>Body of it.</p></main>", "Title\n\nBody of it."),
        (
            "<div class=menu>Soup, 4</div><div id=cookie>Mix the dough.</div>",
            "Soup, 4\nMix the dough.",
        ),
        (
            "<article><p>We use cookies as bait.</p><footer>Ann</footer></article>",
            "We use cookies as bait.\n\nAnn",
        ),
        ("<div class='has-sidebar footer'>All there is.</div>", "All there is."),
    ],
)
def test_no_words_of_a_page_are_lost_or_joined(page, text):
    assert texts_of(prepare(write("a.html", page))) == [text]


def test_a_page_that_marks_its_main_part_gives_that_alone():
    page = "<div>Log in</div><main><p>The article.</p></main><footer>Terms</footer>"
    assert texts_of(prepare(write("a.html", page))) == ["The article."]


def test_pdfs_and_word_files_give_their_text_and_a_scan_is_named():
    changed = f"<w:del>{run('old', 'delText')}</w:del><w:ins>{run('new')}</w:ins>"
    table = f"<w:tbl><w:tr><w:tc><w:p>{run('In a cell')}</w:p></w:tc></w:tr></w:tbl>"
    files = {
        "a.pdf": pdf("The first page", "", "The third"),
        "b.docx": word(f"<w:p>{run('Caf&#233;-')}{changed}</w:p>{table}"),
        "scan.pdf": pdf(""),
    }
    store = prepare(write("c.zip", zipped(files)))
    assert texts_of(store) == ["The first page\n\nThe third", "Café-new\n\nIn a cell"]
    for name, content in files.items():
        write(f"folder/{name}", content)
    assert store.summary.documents == 2 and texts_of(prepare("folder")) == texts_of(store)
    assert {reason: entry.places for reason, entry in store.summary.skipped.items()} == {
        "PDF pages with no text, such as scans": ["c.zip/a.pdf, page 2"],
        "PDFs with no text, such as scans, which need OCR": ["c.zip/scan.pdf"],
    }


LINKS = "".join(f'<li><a href="/{name}">{name}</a>' for name in ("Home", "News", "Contact"))


@pytest.mark.parametrize(
    "furniture",
    [
        '<div id="cookie-banner">Your privacy matters.</div>',
        '<div class="cookieNotice">Wir verwenden Cookies.</div>',
        '<div class="cookies">Ce site vous suit. <button>OK</button></div>',
        '<div class="x1">We use cookies to improve it. <a href="/c">Accept</a></div>',
        '<div class="cookie">This site uses cookies.</div>',
        '<div role="dialog">Join our list! <button>Close</button></div>',
        f'<header><a href="/">Harbour Times</a><ul>{LINKS}</ul></header>',
        '<div class="top-menu"><a href="/">Home</a> | <a href="/a">About</a></div>',
        f"<aside><h3>More</h3><ul>{LINKS}</ul></aside>",
        f"<ul>{LINKS}</ul>",
        "<footer>© Harbour Times. All rights reserved.</footer>",
        '<div id="footer">© Harbour Times</div>',
        '<a href="#top">Skip to content</a>',
    ],
)
def test_what_a_site_puts_around_a_page_is_left_out(furniture):
    page = f"<body>{furniture}<h1>Tides</h1><p>It came at noon.</p>{furniture}"
    assert texts_of(prepare(write("a.html", page))) == ["Tides\n\nIt came at noon."]


def test_links_in_the_middle_of_the_prose_stay():
    paragraph = f"<p>{'Some words. ' * 9}</p>"
    assert (
        "News" in texts_of(prepare(write("a.html", f"{paragraph}<ul>{LINKS}</ul>{paragraph}")))[0]
    )


PICTURE = random.Random(0).randbytes(3000)
BLOB = base64.b64encode(PICTURE).decode()


def mail(subject, body, **options):
    message = EmailMessage()
    message["From"], message["Subject"] = "ann@example.org", subject
    message.set_content(body, **options)
    return message


def crawl(*records):
    """Each is its type, its content's type, and its content."""
    return b"".join(
        b"WARC/1.0\r\nWARC-Type: %b\r\nWARC-Target-URI: http://example.org/\r\n"
        b"Content-Type: %b\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n" % (kind, form, len(data), data)
        for kind, form, data in records
    )


def response(status, form, data):
    head = b"HTTP/1.1 %b\r\nContent-Type: %b\r\n\r\n" % (status, form)
    return b"response", b"application/http; msgtype=response", head + data


def odt(text):
    document = odfdo.Document("text")
    document.body.clear()
    document.body.append(odfdo.Header(1, "Title"))
    document.body.append(odfdo.Paragraph(text))
    document.save(data := io.BytesIO())
    return data.getvalue()


def letter():
    message = mail("Café", "Grüße, Ann", charset="iso-8859-1", cte="base64")
    message.add_alternative("<p>Grüße, <b>Ann</b></p>", subtype="html")
    message.add_attachment(PICTURE, "image", "png", filename="a.png")
    return message.as_bytes()


def saved_page():
    message = mail("Tab", "<nav>Home</nav><p>Süß</p>", subtype="html", cte="quoted-printable")
    message["Snapshot-Content-Location"] = "http://example.org/"
    message.add_related(PICTURE, "image", "png")
    return message.as_bytes()


CELLS = [
    {"cell_type": "markdown", "source": ["# Tides\n", f"![a](data:image/png;base64,{BLOB})"]},
    {"cell_type": "code", "source": "plot(x)", "outputs": [{"data": {"image/png": BLOB}}]},
]
WET = crawl(
    (b"warcinfo", b"application/warc-fields", b"software: none"),
    (b"conversion", b"text/plain", "Der Zug fährt.\n".encode()),
    (b"conversion", b"text/plain", b"WARC/1.0 is a format."),
)
WARC = crawl(
    response(b"200 OK", b"text/html; charset=windows-1251", "<p>Мельник".encode("cp1251")),
    response(b"404 Not Found", b"text/html", b"<p>Not found"),
    response(b"200 OK", b"image/png", PICTURE),
)
WRAPPED = {
    "a.ipynb": (json.dumps({"cells": CELLS}), ["# Tides\n![a]()\n\nplot(x)"]),
    "a.eml": (letter(), ["Café\n\nGrüße, Ann"]),
    "a.mhtml": (saved_page(), ["Süß"]),
    "a.warc.wet.gz": (gzip.compress(WET), ["Der Zug fährt.", "WARC/1.0 is a format."]),
    "a.warc": (WARC, ["Мельник"]),
    "a.rtf": (
        rf"{{\rtf1\ansi{{\fonttbl{{\f0 Arial;}}}}Caf\'e9\par {{\pict {PICTURE.hex()}}}ok}}",
        ["Café\nok"],
    ),
    "a.odt": (odt("Café"), ["Title\n\nCafé"]),
    "wiki_00": (
        '<doc id="1" title="A">\nA\n\nOne.\n</doc>\n<doc id="2">\nB\n</doc>\n',
        ["A\n\nOne.", "B"],
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_container_gives_its_text_whatever_its_name(name):
    content, texts = WRAPPED[name]
    assert texts_of(prepare(write(name, content))) == texts
    assert texts_of(prepare(write("in/download", content).parent)) == texts


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_each_message_in_a_mailbox_is_a_document(newline):
    box = mailbox.mbox("Inbox")
    for message in (
        letter(),
        mail("Two", "Well.\n\nFrom here on, no."),
        mail("Три", "Да", charset="koi8-r"),
    ):
        box.add(message)
    box.close()
    store = prepare(
        write("c.zip", zipped({"Inbox": Path("Inbox").read_bytes().replace(b"\n", newline)})),
        extract=False,
    )
    assert texts_of(store) == [
        "Café\n\nGrüße, Ann",
        "Two\n\nWell.\n\nFrom here on, no.",
        "Три\n\nДа",
    ]
    assert store.summary.skipped["attachments"].places == ["c.zip/Inbox, message 1, a.png"]


def test_a_crawl_whose_lengths_are_wrong_is_damaged():
    with pytest.raises(UserError, match="record 2 is not as long as it says"):
        prepare(write("a.wet", WET.replace(b"Der Zug", b"Der lange Zug")))


MARKUP = {
    "a.svg": '<svg><path d="M 0 0"/></svg>',
    "dump": '<mediawiki xml:lang="en"><page>[[A]]</page></mediawiki>',
    "feed.xml": "<rss></rss>",
    "site.css": "p { color: red }",
    "site.js": "var a = 1;",
}
UNREAD = {"a.epub": zipped({"mimetype": "application/epub+zip"}), "a.pptx": zipped({"ppt/a": ""})}


def test_what_lm_cannot_take_text_from_is_named_and_is_an_error_by_itself():
    for name, content in (MARKUP | UNREAD).items():
        with pytest.raises(UserError, match=f"{name}: lm leaves out .*; to use them, "):
            prepare(write(f"site/{name}", content))
    write("site/z.txt", "text")
    store = prepare("site")
    named = {place for entry in store.summary.skipped.values() for place in entry.places}
    assert texts_of(store) == ["text"] and named == {f"site/{name}" for name in MARKUP | UNREAD}


def test_no_extract_reads_markup_as_it_is():
    files = MARKUP | {"z.html": PAGE.format("utf-8"), "z.md": f"![](data:image/png;base64,{BLOB})"}
    for name, content in (files | {"b.docx": word("")}).items():
        write(f"site/{name}", content)
    store = prepare("site", extract=False)
    assert sorted(texts_of(store)) == sorted(files.values())
    assert "do without --no-extract (1): site/b.docx" in store.summary.notes()[0]


@pytest.mark.parametrize("before", ["", prose(20_000)], ids=["short", "long"])
@pytest.mark.parametrize(
    ("written", "left"),
    [
        (f"![a](data:image/png;base64,{BLOB[:80]}) b", "![a]() b"),
        (
            f'<img src="data:image/png;base64,{base64.encodebytes(PICTURE).decode()}"> b',
            '<img src="\n"> b',
        ),
        (f"\n{base64.encodebytes(PICTURE).decode()}\nThe end", "\n\n\nThe end"),
        (f" {BLOB} b", "  b"),
    ],
    ids=range(4),
)
def test_base64_is_taken_out_of_text(before, written, left, monkeypatch):
    monkeypatch.setattr(contents, "BLOCK", len(before) + 100 if "\n" not in written else 1 << 20)
    store = prepare(write("a.md", f"A{before}{written}"))
    assert texts_of(store) == [f"A{before}{left}"]
    assert [entry.count for entry in store.summary.noted.values()] == [1]


@pytest.mark.parametrize(
    "text",
    [
        "ACGTacgt" * 300,
        PICTURE.hex(),
        "Write data:image/png;base64,AAAA to inline it.",
        "Title: Tides\nReceived: 3 May\n\nThe paper.",
        "From Monday 09:30\nNote: we open late.",
    ],
    ids=range(5),
)
def test_text_that_only_looks_wrapped_stays(text):
    assert texts_of(prepare(write("a.txt", text))) == [text]


@pytest.mark.parametrize(
    "name", ["b.pdf", "b.docx", "a.ipynb", "a.warc", "a.rtf", "a.odt", "wiki_00"]
)
def test_a_damaged_file_stops_unless_skipped(name):
    whole = WRAPPED[name][0] if name in WRAPPED else pdf("Words") if name == "b.pdf" else word("")
    write("notes/a.txt", "fine")
    write(f"notes/{name}", whole[: len(whole) // 2 + 9])
    with pytest.raises(UserError, match=rf"{name} is damaged.*--skip-broken"):
        prepare("notes")
    assert prepare("notes", skip_broken=True).summary.skipped["broken files"].count == 1


def test_documents_among_tables_of_examples_are_not_opened():
    write_rows("data/a.jsonl", [{"q": f"Why {n}?", "a": f"Since {n}."} for n in range(9)])
    write("data/b.pdf", b"%PDF-1.4 cut short")
    write("data/c.html", "<p>Мельник".encode("cp1251"))
    store = prepare("data", prompt="{q}\n", answer="{a}")
    assert [entry.places for entry in store.summary.skipped.values()] == [
        ["data/b.pdf", "data/c.html"]
    ]
