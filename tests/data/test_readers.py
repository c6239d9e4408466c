import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
from itertools import product
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from xopen import zstd

from lm.config.data import DataConfig
from lm.data.formats.text import Text
from lm.errors import UserError
from lm.ingest.readers import json_rows, members, rows, text
from lm.ingest.readers.prompt_rows import PromptReader
from lm.ingest.readers.prompts import read_prompts, read_texts
from lm.ingest.readers.tables import read_rows
from lm.ingest.sources import contents
from lm.ingest.sources.base import documents
from lm.ingest.sources.files import Files
from lm.ingest.summary import Tally
from tests.helpers import prepare, texts_of, write, write_rows

TEXTS = ["Café, “déjà” vu; yes", 'two\nlines, "quoted"', "None", "NA", "007", "  spaced  "]
SAVED_AS = {
    "plain": lambda s: s.encode(),
    "marked": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: s.encode("utf-16"),
    "utf-16 big": lambda s: codecs.BOM_UTF16_BE + s.encode("utf-16-be"),
    "utf-16 unmarked": lambda s: s.encode("utf-16-le"),
    "windows": lambda s: s.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda s: s.replace("\n", "\r").encode(),
    "gzip": lambda s: gzip.compress(s.encode("utf-16")),
    "zstd": lambda s: zstd.compress(s.encode()[:9]) + zstd.compress(s.encode()[9:]),
    "xz": lambda s: lzma.compress(s.encode()),
    "bzip2": lambda s: bz2.compress(s.encode()),
    "pzstd": lambda s: b"\x50\x2a\x4d\x18\0\0\0\0" + zstd.compress(s.encode()),
    "unpacked by a browser": lambda s: s.encode(),
}
SUFFIXES = {"gzip": ".gz", "zstd": ".zst", "pzstd": ".zst", "xz": ".xz", "bzip2": ".bz2"}
SUFFIXES["unpacked by a browser"] = ".gz"


def table(texts=TEXTS, header=("id", "text"), **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows([header, *enumerate(texts)])
    return file.getvalue()


CONTENTS = {
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "a.jsonl": "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS),
    "a.json": json.dumps([{"n": 1, "text": t} for t in TEXTS], ensure_ascii=False, indent=2),
    "a.md": "\n".join(TEXTS),
}


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("name", CONTENTS)
def test_a_file_reads_the_same_however_it_was_saved(name, how):
    path = write(name + SUFFIXES.get(how, ""), SAVED_AS[how](CONTENTS[name]))
    assert texts_of(prepare(path)) == (["\n".join(TEXTS)] if name == "a.md" else TEXTS)


@pytest.mark.parametrize(
    "content",
    [
        table(delimiter=";"),
        "sep=;\n" + table(delimiter=";"),
        "Export of notes, March\n\n" + table(),
        "Content,\n,\n" + table(),
        table(header=("ID", "Text ")).replace("\n2,", "\n\n,\n2,") + ",\n\n",
        table(header=("", "review")),
        table(header=("id", "review"), quoting=csv.QUOTE_ALL),
        table(header=("id", "Body")),
        table(TEXTS[:3]) + table(TEXTS[3:]),
    ],
)
def test_spreadsheet_habits(content):
    assert texts_of(prepare(write("a.csv", content))) == TEXTS


def test_a_single_column_keeps_its_commas():
    assert texts_of(prepare(write("a.csv", "text\nyes, and no\nwell, maybe\n"))) == [
        "yes, and no",
        "well, maybe",
    ]


def test_a_row_of_a_single_column_is_no_header_and_a_title_is_none_either():
    texts = ["Great, thanks", "The cat sat on the mat.", "Good, cheap"]
    assert texts_of(prepare(write("a.csv", "\n".join(["review", *texts])))) == texts
    assert texts_of(prepare(write("b.csv", "Export\nid,review\n1,So it is\n"))) == ["So it is"]


def test_a_cell_that_says_text_is_no_header():
    path = write("a.csv", "review,kind\nA fine book.,video\nA poor one.,text\nMiddling.,audio\n")
    with pytest.raises(UserError, match=r"ambiguous.*review, kind.*--column"):
        prepare(path)
    assert texts_of(prepare(path, column="Review")) == ["A fine book.", "A poor one.", "Middling."]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("Date,Spring export\ntext,id\nGreat film,1\nStory,2\n", "text"),
        ("Reviews,Spring export\nid,text\n1,Great film\n2,Story\n", "text"),
        ("review\nGreat film\nStory\n", "review"),
        ("description,page\nGreat film,p4\nStory,p5\n", "description"),
    ],
)
def test_a_doubtful_header_or_column_is_not_guessed(content, column):
    with pytest.raises(UserError, match=r"ambiguous.*--column"):
        prepare(write("a.csv", content))
    assert texts_of(prepare("a.csv", column=column)) == ["Great film", "Story"]


def test_a_table_with_no_header_loses_no_row():
    with pytest.raises(UserError, match="header"):
        prepare(write("a.csv", "1,The first text.\n2,The second text.\n"))


def test_parquet_and_nested_columns():
    values = [{"doc": {"fr": t}, "text": "x"} for t in TEXTS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(values), "a.parquet")
    assert texts_of(prepare("a.parquet", column="doc.fr")) == TEXTS


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", "{}\n{}\n{}\n"), ("a.json", "[{},\n{},\n{}]")]
)
def test_json_numbers_and_half_surrogates_are_text(name, form):
    path = write(name, form.format('{"text": 1.10}', '{"text": "a\\ud83d"}', '{"text": null}'))
    store = prepare(path)
    assert texts_of(store) == ["1.10", "a\ufffd"]
    assert store.summary.skipped["empty documents"].places == [f"{name}, line 3"]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("Mlynář přišel domů a řekl, že večeře je na stole.", "cp1250"),
        ("Zażółć gęślą jaźń, powiedział młynarz.", "iso8859_2"),
        ("Değirmenci akşam eve döndü ve ışığı yaktı.", "cp1254"),
        ("Привет, мир", "cp1251"),
        ("日本語の文章です", "shift_jis"),
        ("un café très froid", "mac_roman"),
    ],
)
def test_an_ambiguous_encoding_names_the_option(content, encoding):
    path = write("a.txt", f"first\n{content}".encode(encoding))
    with pytest.raises(UserError, match=r"a.txt, line 2.*--encoding"):
        prepare(path)
    assert texts_of(prepare(path, encoding=encoding)) == [f"first\n{content}"]


@pytest.mark.parametrize("end", ["café très froid", "Größe für “alle”", "año, ¿qué más?"])
def test_a_guessed_encoding_is_listed_and_a_named_one_is_not(capsys, end):
    path = write("a.txt", ("plain\n" * 20_000 + f"un {end} ici").encode("cp1252"))
    assert texts_of(prepare(path))[0].endswith(f"{end} ici")
    assert prepare(path).summary.guessed["cp1252"].places == ["a.txt"]
    assert "Guessed the encoding cp1252; if wrong, use --encoding" in capsys.readouterr().err
    store = prepare(path, encoding="cp1252")
    assert texts_of(store)[0].endswith(f"{end} ici") and not store.summary.guessed
    assert prompts_in(write("b.txt", b"caf\xe9 au lait")) == ["café au lait"]
    assert "b.txt is read as cp1252" in capsys.readouterr().err


@pytest.mark.parametrize("between", [0, 100_000])
def test_windows_text_followed_by_utf8_is_refused(between):
    windows = "Yes.\nThe café on the corner was open.\n".encode("cp1252")
    with pytest.raises(UserError, match="line 2: this is not UTF-8"):
        prepare(write("a.txt", windows + b"a " * between + "Her résumé was long.".encode()))


def test_a_few_russian_lines_among_english_ones_are_not_taken_for_western_text():
    english = "The cat sat on the mat, and the dog ran home.\n" * 100
    with pytest.raises(UserError, match="line 101: this is not UTF-8"):
        prepare(write("a.txt", f"{english}Кошка сидела на ковре.\n{english}".encode("cp1251")))


def test_text_that_starts_like_a_utf7_mark_is_utf8():
    text = "+/v8 café, 1+1 " * 10_000
    assert texts_of(prepare(write("a.txt", text))) == [text]


def test_utf8_with_one_bad_byte_is_not_taken_for_windows_text():
    with pytest.raises(UserError, match="line 3"):
        prepare(write("a.txt", "café\n\n".encode() + b"caf\xe9"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n'),
        ("a.jsonl", '{"text": "a"}\n\n{"other": "b"}\n{"text": "c"}\n'),
        ("a.jsonl", '{"text": "a"}\n\n{"text": ["b"]}\n{"text": "c"}\n'),
        ("a.json", '[\n{"text": "a"},\n7,\n{"text": "c"}]'),
        ("a.csv", "id,text\n1,a\n2,b,b\n3,c\n"),
        ("a.csv", 'id,text\n1,a\n2,"b"b\n3,c\n'),
        ("a.csv", "id,text\n1,a\n2\n3,c\n"),
    ],
)
def test_a_broken_row_stops_unless_skipped(name, content):
    path = write(name, content)
    with pytest.raises(UserError, match=rf"{name}, line 3.*--skip-broken"):
        prepare(path)
    store = prepare(path, skip_broken=True)
    assert texts_of(store) == ["a", "c"] and store.summary.skipped["broken rows"].count == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2.*not closed"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "ends before"),
        ("a.json", b'[{"text": "a"},\n{"text" "b"}]', "line 2"),
        ("a.json", b"[" * 100_000, "nested more than 200 deep"),
        ("a.txt", b"\x00\x01\x02\x00\x00", "binary"),
        ("a.txt", b"\x00\x01\x02\x03", "binary"),
        ("a.txt", b" \n", "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_that_cannot_be_skipped(name, content, message):
    with pytest.raises(UserError, match=message):
        prepare(write(name, content), skip_broken=True)


@pytest.mark.parametrize("pack", [gzip.compress, zstd.compress, bz2.compress])
def test_a_file_that_expands_too_far_is_refused(pack, monkeypatch):
    monkeypatch.setattr(members, "ALWAYS_ALLOWED", 1 << 20)
    with pytest.raises(UserError, match="expands more than 200 times"):
        prepare(write("a.txt.gz", pack(b"a" * (40 << 20))))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_row_beyond_the_limit_is_refused(name):
    start = {"a.jsonl": '{"text": "', "a.json": '[{"text": "', "a.csv": "text\n"}[name]
    with pytest.raises(UserError, match="longer than 16,000,000"):
        prepare(write(name, start + "a" * (rows.LONGEST_ROW + 99)))


cells = st.text(st.sampled_from([*'ab ,;\t"\n\\[]{}é🙂']), max_size=30).map("x{}".format)


@given(
    texts=st.lists(cells, min_size=1), block=st.integers(1, 40), indent=st.sampled_from([None, 1])
)
def test_a_json_array_in_pieces_equals_the_whole(texts, block, indent):
    values = [{"text": t, "more": [True, None, {"x": t}]} for t in texts]
    content = json.dumps(values, indent=indent)
    blocks = [content[n : n + block] for n in range(0, len(content), block)]
    assert [found.value for found in json_rows.json_values(Path("a"), blocks)] == values


@given(texts=st.lists(cells, min_size=1), delimiter=st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_reads_back(texts, delimiter):
    path = write("a.csv", table(texts, delimiter=delimiter))
    tabs = [[line.count("\t") for line in text.split("\n") if line.strip()] for text in texts]
    # Where each line of a cell looks like a row, it is one.
    assume(
        delimiter != "\t"
        or not any(
            "\n" in x and t[0] == 0 and set(t[1:]) <= {1} for x, t in zip(texts, tabs, strict=True)
        )
    )
    assert [row.text("text") for row in read_rows(path, ["text"], guessing=True)] == texts


def test_quotation_marks_in_an_unquoted_tsv_are_text():
    path = write("a.tsv", 'id\ttext\n1\t"Hello," she said\n2\tplain\n')
    assert texts_of(prepare(path)) == ['"Hello," she said', "plain"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.tsv", 'text\tid\n"two\nlines"\t1\n"a"\t2\n"b"\t3\n', {}, "line 2: cells are missing"),
        ("a.csv", "1,one\n2,two\n3,three\n", {"column": "2"}, "by name, not by number"),
        ("a.jsonl", '{"title": "Hi", "messages": [{"content": "A long reply"}]}', {}, "ambiguous"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', {}, "train and test"),
        ("a.txt", "the same", {"val": "a.txt"}, "Nothing is left for training"),
    ],
)
def test_what_could_be_misread_is_refused(name, content, options, message):
    with pytest.raises(UserError, match=message):
        prepare(write(name, content), **options)


@given(
    content=st.text(st.sampled_from([*"ab \r\né🙂#"]), min_size=1).map("x{}".format),
    block=st.integers(1, 9),
    encoding=st.sampled_from(["utf-8", "utf-16", "utf-8-sig"]),
    marker=st.sampled_from([None, "#", "a#"]),
)
def test_a_text_file_in_pieces_equals_the_whole(content, block, encoding, marker):
    whole = content.replace("\r\n", "\n").replace("\r", "\n")
    expected = [t for t in (whole.split(marker) if marker else [whole]) if t.strip()]
    path = str(write("a.txt", content.encode(encoding)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "SHORT_FILE", block)
        patch.setattr(contents, "BLOCK", block)
        found = documents(
            [Files([path])], Text(DataConfig(sources=[path], split_on=marker)), Tally(False)
        )
        texts = ["".join(document.pieces()) for document in found]
    assert [t for t in texts if t.strip()] == expected


def test_lists_in_cells():
    def answers(cell):
        return rows.Row({"a": cell}, "here", typed=False).texts("a")

    assert rows.Row({"a": "[1, 2]"}, "in JSON").texts("a") == ["[1, 2]"]
    assert answers('["x", "y"]') == answers("['x', 'y']") == answers(["x", "y"]) == ["x", "y"]
    assert answers("[sic] x") == ["[sic] x"] and answers("[1.10, 2]") == ["1.10", "2"]
    with pytest.raises(UserError, match="as JSON"):
        answers("['x' 'y']")


def prompts_in(path, **options):
    reader = PromptReader(**options)
    return read_prompts(path, None, reader.columns, reader)


ASKED = {"role": "user", "content": "Why?"}


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"id": 1, "prompt": "Why?", "label": 3}, {}, "Why?"),
        ({"instruction": "Why?", "input": "So.", "output": "No."}, {}, "Why?\n\nSo."),
        ({"prompt": "Why?", "system": "S"}, {}, [{"role": "system", "content": "S"}, ASKED]),
        ({"messages": [ASKED, {"role": "assistant", "content": "No."}]}, {}, [ASKED]),
        ({"prompt": [ASKED]}, {}, [ASKED]),
        ({"q": "Why?", "system": "S"}, {"own": ["q"], "ignored": ["System"]}, "Why?"),
        ({"q": "Why?", "system": "S"}, {"own": ["q"]}, UserError("--ignore-columns system")),
        ({"prompt": "Why?", "max_tokens": 3}, {}, UserError("max_tokens would not be used")),
        ({"messages": [ASKED], "tools": [{}]}, {}, UserError("tools would not be used")),
        ({"messages": [ASKED]}, {"why_no_chat": "no"}, UserError("a conversation, and no")),
    ],
)
def test_each_field_of_a_prompts_row_is_honoured_or_refused(row, options, expected):
    table = write_rows("a.jsonl", [row])
    if isinstance(expected, UserError):
        with pytest.raises(UserError, match=str(expected)):
            prompts_in(table, **options)
    else:
        assert prompts_in(table, **options) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'id,prompt\n1,"a, b"\n,\n3,c\n\n', ["a, b", None, "c"]),
        ("a.csv", '\ufeffprompt\r\na\r\n\r\nb\r\n""\r\nc\r\n', ["a", None, "b", None, "c"]),
        ("a.csv", "Report,\r\rid,prompt\r1,a\rid,prompt\r2,b", ["a", None, "b"]),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": null}\n{"prompt": "b"}', ["a", None, "b"]),
        ("a.txt", "Well, yes\nOh, no\n", ["Well, yes", "Oh, no"]),
        ("a.csv", "question,answer\nWhy?,No.\n", "the header has no column"),
        ("a.txt", "\n" * 99, "holds no"),
        ("a.txt", "a" + "\n" * 99, "over 9 blank lines"),
        ("a.csv", "prompt\na" + "\n" * 99, "over 9 blank lines"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_pipe_is_read_as_its_file_and_each_row_keeps_its_place(
    monkeypatch, name, content, expected
):
    monkeypatch.setattr("lm.ingest.readers.prompts.MAX_BLANK", 9)

    def texts_in(path):
        return [texts and texts[0] for texts in read_texts(path, None, ["review"], False)]

    for read, path in product((prompts_in, texts_in), (write(name, content.encode()), Path("-"))):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        if isinstance(expected, str):
            with pytest.raises(UserError, match=expected):
                read(path)
        else:
            assert read(path) == expected


def test_prompt_files():
    lines = write("a.txt", "é one\r\n\r\ntwo \r\n".encode("utf-16"))
    unnamed = write_rows("b.txt", [{"Prompt": "é one"}, {"prompt": "two "}])
    sheet = write("c.csv", "n;prompt\n1;é one\n2;two \n")
    assert prompts_in(lines) == prompts_in(unnamed) == prompts_in(sheet) == ["é one", "two "]
    with pytest.raises(UserError, match="no prompts"):
        prompts_in(write("d.txt", "\n"))
