"""Tables in the shapes that people save them in, and how their rows become documents."""

import csv
import datetime
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from lm.errors import UserError
from lm.ingest.readers import json_rows
from lm.ingest.readers.prompt_rows import PromptReader
from lm.ingest.readers.prompts import read_prompts
from lm.ingest.readers.tables import read_rows
from tests.data.test_archives import zipped
from tests.helpers import prepare, texts_of, write, write_rows

TEXTS = ["The first text, which is about Łódź.", "The second one is a little longer.", "A third."]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
SHAPES = {
    "texts": TEXTS,
    "wrapped": {"version": "1.0", "data": ROWS},
    "wrapped beside a schema": {"schema": {"fields": [{"name": "id"}]}, "data": ROWS},
    "wrapped beside another list": {"licences": [{"name": "MIT"}], "items": ROWS},
    "wrapped texts": {"sentences": TEXTS},
    "columns as lists": {"id": [0, 1, 2], "text": TEXTS},
    "pandas' columns": {"id": {"0": 0, "1": 1, "2": 2}, "text": dict(enumerate(TEXTS))},
    "pandas' index": dict(enumerate(ROWS)),
    "pandas' split": {"columns": ["id", "text"], "index": [0, 1, 2], "data": [*enumerate(TEXTS)]},
    "pandas' series": dict(enumerate(TEXTS)),
    "by id": {f"doc-{row['id']}": row for row in ROWS},
    "encoded twice": [json.dumps(row) for row in ROWS],
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_json_in_any_shape_gives_its_rows(shape, indent):
    path = write("data/a.json", json.dumps(SHAPES[shape], indent=indent))
    assert texts_of(prepare(path)) == texts_of(prepare("data")) == TEXTS


def test_a_wrapper_may_be_longer_than_a_row(monkeypatch):
    monkeypatch.setattr(json_rows, "LONGEST_ROW", 300)
    rows = [{"text": f"row {n}", "tags": [{"n": n}]} for n in range(100)]
    path = write("a.json", json.dumps({"version": 1, "data": rows, "count": 100}))
    assert texts_of(prepare(path)) == [row["text"] for row in rows]
    with pytest.raises(UserError, match="train and test"):
        prepare(write("b.json", json.dumps({"train": rows, "test": rows[:2]})))


def test_one_row_with_a_list_in_it_is_one_row():
    row = {"text": "The text.", "comments": [{"text": "one"}, {"text": "two"}]}
    assert texts_of(prepare(write("a.json", json.dumps(row)))) == ["The text."]


@pytest.mark.parametrize(
    "settings",
    [
        {"version": "0.2", "configurations": [{"name": "a", "type": "b"}, {"name": "c"}]},
        {"files": ["a.ts", "b.ts"]},
        ["red", "green"],
        {"a": [{"x": 1}], "b": [{"y": 2}]},
    ],
)
def test_a_programs_settings_in_a_folder_are_read_only_as_code(settings):
    write("code/a.txt", "text")
    write("code/settings.json", json.dumps(settings))
    store = prepare("code")
    assert texts_of(store) == ["text"] and "code/settings.json" in store.summary.notes()[0]
    assert texts_of(prepare("code", extract=False)) == ["text", json.dumps(settings)]


def as_bytes(save):
    save(pyarrow.Table.from_pylist(ROWS), data := io.BytesIO())
    return data.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize("column", [None, "text"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("AA/wiki_00", LINES),
        ("wiki_00.gz", gzip.compress(LINES.encode("utf-16"))),
        ("rows.txt", LINES),
        ("scraped.jl", LINES),
        ("export", "sep=;\rMarch\r\rid;text\r" + "".join(f"0;{text}\r" for text in TEXTS)),
        ("part.jsonl-00000-of-00001", LINES),
        ("array", json.dumps(ROWS, indent=1)),
        ("part-0", "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(TEXTS))),
        ("000000_0", as_bytes(pyarrow.parquet.write_table)),
        ("a.parquet.gz", gzip.compress(as_bytes(pyarrow.parquet.write_table))),
        ("a.feather", as_bytes(pyarrow.feather.write_feather)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_table_is_known_by_its_content(name, content, column):
    write(f"data/{name}", content)
    assert texts_of(prepare("data", column=column)) == TEXTS


@pytest.mark.parametrize("name", ["README", "notes.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "Dear all, text me\nYes, do\n",
        '["Hello," she said.] So.\n',
        "Audio, text, video\nWe discussed budget, hiring, and plans\nThen lunch, tea, home\n",
        "Text, context and meaning\n" + "One, two\nThree, four\n",
        '{"text": "hi"} is what it sent.\nSo it did.\n',
    ],
)
def test_prose_is_no_table(name, text):
    assert texts_of(prepare(write(name, text))) == [text]


@pytest.mark.parametrize("name", ["events", "m.feather", "m.json"])
def test_a_table_with_no_clear_text_stops_a_folder(name):
    rows = [{"a": "one cell that has many words in it", "b": "and so has this other one"}] * 3
    write("notes/a.txt", "text")
    write_rows("notes/events", rows) if name == "events" else None
    write("notes/m.json", json.dumps({"q": rows})) if name == "m.json" else None
    if name == "m.feather":
        pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), "notes/m.feather")
    with pytest.raises(UserError, match=f"{name}.*ambiguous"):
        prepare("notes")


@pytest.mark.parametrize("text", ["```csv\nid,text\n1,a\n2,b\n```\n", f"// saved\n{LINES}"])
def test_a_table_with_other_lines_in_it_is_not_read_as_prose(text):
    with pytest.raises(UserError, match=r"^export(, line 5| is mostly JSON Lines)"):
        prepare(write("export", text))


def test_each_text_in_a_named_list_is_a_document():
    squad = {"data": [{"title": "A", "paragraphs": [{"context": text} for text in TEXTS]}]}
    assert (
        texts_of(prepare(write("a.json", json.dumps(squad)), column="paragraphs.context")) == TEXTS
    )


def test_what_datasets_saves_gives_its_rows_alone():
    import datasets

    table = datasets.Dataset.from_list(ROWS)
    table.save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"text": row["text"].upper()})
    assert list(Path("one").glob("cache-*.arrow")) and texts_of(prepare("one")) == TEXTS
    datasets.DatasetDict(train=table.select([0, 1]), unsupervised=table.select([2])).save_to_disk(
        "two"
    )
    assert texts_of(prepare("two")) == TEXTS


SHARED = [{"from": "human", "value": "Hi there"}, {"from": "gpt", "value": "Hello"}]
SAID = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": SAID},
        SAID,
        {"id": "x", "conversations": SHARED},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hi there"}]},
                SAID[1],
            ]
        },
        {"messages": json.dumps(SAID)},
        {"instruction": "Hi there", "input": "", "output": "Hello"},
        {"prompt": "Hi there", "completion": "Hello"},
        {"prompt": SAID[:1], "completion": SAID[1:]},
    ],
)
def test_chat_rows_are_read_as_conversations(row):
    for path in (write_rows("a.jsonl", [row]), write("data/a.json", json.dumps([row])).parent):
        assert texts_of(prepare(path)) == ["User: Hi there\n\nAssistant: Hello"]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", '{"prompt": "What is 1+1?", "completion": 2}', {}),
        ("a.json", '{"instruction": {"0": "What is 1+1?"}, "output": {"0": "2"}}', {}),
        (
            "a.csv",
            "messages\n\"[{'from': 'human', 'value': 'What is 1+1?'}, "
            "{'from': 'gpt', 'value': '2'}]\"",
            {"column": "messages"},
        ),
    ],
)
def test_a_short_answer_is_not_lost_to_a_guess_at_the_column(name, content, options):
    assert texts_of(prepare(write(name, content), **options)) == [
        "User: What is 1+1?\n\nAssistant: 2"
    ]


def test_a_conversation_keeps_its_system_message_and_input():
    row = {"system": "Be brief.", "instruction": "Add.", "input": "1 and 2", "output": "3 it is"}
    assert texts_of(prepare(write_rows("a.jsonl", [row]))) == [
        "System: Be brief.\n\nUser: Add.\n\n1 and 2\n\nAssistant: 3 it is"
    ]
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}
    with pytest.raises(UserError, match=r"line 2: messages holds a picture.*--skip-broken"):
        prepare(write_rows("b.jsonl", [{"messages": SAID}, {"messages": [picture]}]))


QUESTIONS = "question,answer\nWhy?,So {it} is\n,\nHow?,\n"


def test_a_template_joins_columns_and_runs_no_code():
    store = prepare(write("a.csv", QUESTIONS), template="Q: {Question}\nA: {answer} {{x}}")
    assert texts_of(store) == ["Q: Why?\nA: So {it} is {x}", "Q: How?\nA:  {x}"]
    path = write("a.jsonl", '{"q": "a", "c": NaN, "all": {"text": ["b", "c"]}}\n')
    assert texts_of(prepare(path, template="{q}{c}{all.text.1}")) == ["ac"]
    for template, message in {
        "{q.__class__}": r"no column q\.__class__",
        "{q!r}": "no column q!r",
        "{al}": "Did you mean all",
        "plain": "names no column",
    }.items():
        with pytest.raises(UserError, match=message):
            prepare(path, template=template)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_list_of_columns_points_to_the_template(name):
    write("a.csv", QUESTIONS)
    write_rows("a.jsonl", [{"question": "Why?", "answer": "So"}])
    with pytest.raises(UserError, match=r"--template '\{question\}\\n\{answer\}'"):
        prepare(name, column="question,answer")


@pytest.mark.parametrize("second", ["b.csv", "b.jsonl"])
def test_tables_whose_columns_differ_have_a_way_on(second):
    write("data/a.csv", "title,review\nA film,It was good\n")
    write(
        f"data/{second}", "comment\nMiddling\n" if second == "b.csv" else '{"comment": "Middling"}'
    )
    with pytest.raises(UserError, match=rf"{second}.*--column 'review\|"):
        prepare("data", column="review")
    assert texts_of(prepare("data", column="review|comment")) == ["It was good", "Middling"]
    with pytest.raises(UserError, match=rf"(?s){second}.*does not fit, add --column"):
        prepare("data", template="{title}: {review}")
    both = prepare("data", template="{title}: {review}", column="comment")
    assert texts_of(both) == ["A film: It was good", "Middling"]


def test_a_title_above_a_header_of_one_column_is_not_silently_the_header():
    path = write("a.csv", "Reviews\n\nreview\nIt was good.\nIt was bad.\n")
    with pytest.raises(UserError, match=r"ambiguous whether line 1 or line 3.*--column"):
        prepare(path)
    assert texts_of(prepare(path, column="review")) == ["It was good.", "It was bad."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_on": "\\n"}, "The marker of --split-on never occurred. A shell passes"),
        ({"column": "text"}, "--column was not used"),
        ({"template": "{text}"}, "--template was not used"),
    ],
)
def test_an_option_that_did_nothing_is_refused(options, message):
    for _ in range(2):  # also when the store is found in the cache
        with pytest.raises(UserError, match=message):
            prepare(write("a.txt", "one\ntwo"), **options)
    assert texts_of(prepare("a.txt", split_on="\n")) == ["one", "two"]


@pytest.mark.parametrize("encoding", ["iso2022_jp", "iso2022_kr", "hz", "utf-7"])
def test_a_named_encoding_is_obeyed_though_its_bytes_are_ascii(encoding):
    write("notes/a.txt", "日本 文章\n".encode(encoding))
    write("notes/b.txt", "café")
    assert texts_of(prepare("notes", encoding=encoding)) == ["日本 文章\n", "café"]
    if encoding == "iso2022_jp":
        store = prepare("notes")
        assert texts_of(store)[0] == "日本 文章\n" and list(store.summary.guessed) == [encoding]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Wait," he said.', '"Who is there?"', 'It is 5" wide.', '"Yes." "No."'],
        ['"Come in, she said.', "It rains.", 'He said "no" twice.'],
        ['"Who is there?"', "Nobody."],
        ['"Well, well."', "Nobody, sir."],
        ['"open', "middle", 'shut"'],
        ['"never shut', "end"],
        ['"He said ""no"""', '"Go," he said.', 'A "b" c'],
    ],
)
@pytest.mark.parametrize("line", ["{}", "{}\tx", "x\t{}"])
def test_every_line_of_a_tsv_that_quotes_nothing_is_a_row(cells, line):
    if line == "{}" and cells[0] == '"open':  # which is just how a program writes one long cell
        cells = [*cells, 'a "b"', 'c "d"']
    path = write("a.tsv", "".join(line.format(cell) + "\n" for cell in ["text", *cells]))
    assert [row.text("text") for row in read_rows(path, ["text"])] == cells


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("cell", ['"Who is there?"', '5" wide', "two\nlines", "a\ttab", "a, b"])
def test_a_tsv_that_pandas_quoted_reads_back(cell, quoting):
    import pandas

    pandas.DataFrame({"text": [cell, "plain"]}).to_csv("a.tsv", sep="\t", quoting=quoting)
    assert [row.text("text") for row in read_rows(Path("a.tsv"), ["text"])] == [cell, "plain"]


def test_blank_lines_do_not_make_a_quoted_tsv_pass_for_a_plain_one():
    assert texts_of(prepare(write("a.tsv", 'id\ttext\n\n1\t"A ""b"""\n\n\n'))) == ['A "b"']


def test_excel_quotes_the_cells_of_a_tsv_that_have_commas():
    path = write("a.tsv", b'id\ttext\r\n1\t"Yes, do."\r\n2\tNo.\r\n')
    assert texts_of(prepare(path)) == ["Yes, do.", "No."]


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return book


def test_a_workbook_gives_the_rows_of_each_sheet_that_has_the_columns():
    titled = [[], [None, "Questions, spring"], [], [None, "Answer", "Question"], [None, "b", "a"]]
    plain = [["question", "answer"], ['"c"\nd', "e"], [], ["question", "answer"], ["f"]]
    book = workbook("a.xlsx", Notes=[["Ask the office."]], One=titled, Two=plain, Old=plain, Z=[])
    book["Old"].sheet_state = "hidden"
    book.save("a.xlsx")
    store = prepare("a.xlsx", template="{question}={answer}")
    assert texts_of(store) == ["a=b", '"c"\nd=e', "f="]
    assert {reason: entry.places for reason, entry in store.summary.skipped.items()} == {
        "hidden sheets": ["a.xlsx, sheet Old"],
        "sheets that lack the columns": ["a.xlsx, sheet Notes"],
        "lines above a header": ["a.xlsx, sheet One, row 2"],
        "repeated headers": ["a.xlsx, sheet Two, row 4"],
    }
    with pytest.raises(UserError, match="the header has no column reply"):
        prepare("a.xlsx", column="reply")


@pytest.mark.parametrize("name", ["a.xlsx", "download"])
def test_a_workbook_is_a_table_in_folders_and_archives(name):
    workbook(name, About=[["name", "role"], ["Ann", "cook"]], S=[["id", "text"], *enumerate(TEXTS)])
    write("in/c.zip", zipped({name: Path(name).read_bytes(), "~$a.xlsx": b"\3Ann\0"}))
    assert texts_of(prepare(name)) == texts_of(prepare("in")) == TEXTS


def test_a_cell_is_the_text_that_a_person_would_read():
    day, moment = datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 9, 30)
    values = [7, 0.25, 3.0, 0.1 + 0.2, 12345678901234, True, day, moment, "007", "a_x000D_\nb"]
    book = workbook("a.xlsx", S=[["prompt"], *([value] for value in values), [" "], ["z"]])
    book["S"]["A2"].number_format, book["S"]["A3"].number_format = "000", "0%"
    book.save("a.xlsx")
    assert read_prompts(Path("a.xlsx"), None, ["prompt"], PromptReader()) == [
        *("007", "25%", "3", "0.3", "12345678901234", "TRUE"),
        *("2024-02-01", "2024-02-01 09:30:00", "007", "a\nb", None, "z"),
    ]


def test_a_formula_gives_its_value_and_one_with_none_breaks_its_row():
    workbook("a.xlsx", S=[["q", "a"], ["sum", "=1+2"], ["never", "=2+2"], ["error", "#N/A"]])
    with zipfile.ZipFile("a.xlsx") as book:
        parts = {name: book.read(name) for name in book.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    parts[sheet] = re.sub(rb"<f>1\+2</f><v(></v>| ?/>)", b"<f>1+2</f><v>3</v>", parts[sheet])
    path = write("a.xlsx", zipped(parts))
    assert texts_of(prepare(path, column="q")) == ["sum", "never", "error"]
    with pytest.raises(UserError, match="row 3: a holds a formula that was never computed"):
        prepare(path, column="a")
    store = prepare(path, column="a", skip_broken=True)
    assert texts_of(store) == ["3"] and store.summary.skipped["broken rows"].count == 2


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"Train": [["text"], ["a"]], "Test": [["text"], ["b"]]}, "one is held out"),
        ({"A": [["review"], ["a"]], "B": [["comment"], ["b"]]}, "ambiguous which of its sheets"),
    ],
)
def test_sheets_that_may_not_be_one_table_are_refused(sheets, message):
    workbook("a.xlsx", **sheets)
    with pytest.raises(UserError, match=message):
        prepare("a.xlsx")
