import io

import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from lm.data.readers import extraction
from lm.errors import UserError
from tests.data.test_archives import zipped
from tests.helpers import prepare, texts_of, write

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
    assert texts_of(prepare(path, extract=True)) == [TEXT]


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
    ],
)
def test_no_words_of_a_page_are_lost_or_joined(page, text):
    assert texts_of(prepare(write("a.html", page), extract=True)) == [text]


def test_a_page_that_marks_its_main_part_gives_that_alone():
    page = "<div>Log in</div><main><p>The article.</p></main><footer>Terms</footer>"
    assert texts_of(prepare(write("a.html", page), extract=True)) == ["The article."]


def test_pdfs_and_word_files_give_their_text_and_a_scan_is_named():
    changed = f"<w:del>{run('old', 'delText')}</w:del><w:ins>{run('new')}</w:ins>"
    table = f"<w:tbl><w:tr><w:tc><w:p>{run('In a cell')}</w:p></w:tc></w:tr></w:tbl>"
    files = {
        "a.pdf": pdf("The first page", "", "The third"),
        "b.docx": word(f"<w:p>{run('Caf&#233;-')}{changed}</w:p>{table}"),
        "scan.pdf": pdf(""),
    }
    store = prepare(write("c.zip", zipped(files)), extract=True)
    assert texts_of(store) == ["The first page\n\nThe third", "Café-new\n\nIn a cell"]
    for name, content in files.items():
        write(f"folder/{name}", content)
    assert store.summary.documents == 2 and texts_of(prepare("folder", extract=True)) == texts_of(
        store
    )
    assert {reason: entry.places for reason, entry in store.summary.skipped.items()} == {
        "PDF pages with no text, such as scans": ["c.zip/a.pdf, page 2"],
        "PDFs with no text, such as scans, which need OCR": ["c.zip/scan.pdf"],
    }


def test_without_the_option_such_files_are_named_with_it(capsys):
    page = PAGE.format("utf-8")
    for name, content in {"a.html": page, "b.pdf": pdf("Words"), "c.docx": word("")}.items():
        write(f"wiki/{name}", content)
    assert texts_of(prepare("wiki")) == [page]
    notes = capsys.readouterr().err
    assert "add --extract. Files (1): wiki/a.html" in notes
    assert "--extract would read (2): wiki/b.pdf; wiki/c.docx" in notes
    with pytest.raises(UserError, match=r"b\.pdf is a PDF file.*add --extract"):
        prepare("wiki/b.pdf")


@pytest.mark.parametrize("name", ["b.pdf", "b.docx"])
def test_a_damaged_file_stops_unless_skipped(name):
    write("notes/a.txt", "fine")
    write(f"notes/{name}", (pdf("Words") if name == "b.pdf" else word(""))[:99])
    with pytest.raises(UserError, match=rf"{name}: this .* cannot be read.*--skip-broken"):
        prepare("notes", extract=True)
    assert (
        prepare("notes", extract=True, skip_broken=True).summary.skipped["broken files"].count == 1
    )


def test_a_missing_extra_is_named_first(monkeypatch):
    monkeypatch.setattr(extraction, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="EXTRAS=extract"):
        prepare("not looked for", extract=True)
