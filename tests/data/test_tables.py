"""Tables in the shapes that people save them in, and how their rows become documents."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from lm.data.readers import json_rows
from lm.errors import UserError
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
def test_a_programs_settings_in_a_folder_stay_text(settings):
    store = prepare(write("code/settings.json", json.dumps(settings)).parent)
    assert texts_of(store) == [json.dumps(settings)] and store.summary.noted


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
def test_a_table_that_earlier_releases_passed_over_does_not_stop_a_folder(name):
    rows = [{"a": "one cell that has many words in it", "b": "and so has this other one"}] * 3
    write("notes/a.txt", "text")
    write_rows("notes/events", rows) if name == "events" else None
    write("notes/m.json", json.dumps({"q": rows})) if name == "m.json" else None
    if name == "m.feather":
        pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), "notes/m.feather")
    store = prepare("notes")
    assert texts_of(store) == ["text"] and "ambiguous" in store.summary.notes()[0]
    with pytest.raises(UserError, match="ambiguous"):
        prepare(f"notes/{name}")


@pytest.mark.parametrize("text", ["```csv\nid,text\n1,a\n2,b\n```\n", f"// saved\n{LINES}"])
def test_a_doubtful_table_that_is_read_as_prose_is_named(text):
    store = prepare(write("export", text))
    assert texts_of(store) == [text] and "Files (1): export" in store.summary.notes()[0]


def test_each_text_in_a_named_list_is_a_document():
    squad = {"data": [{"title": "A", "paragraphs": [{"context": text} for text in TEXTS]}]}
    assert (
        texts_of(prepare(write("a.json", json.dumps(squad)), column="paragraphs.context")) == TEXTS
    )


def test_what_datasets_saves_gives_its_rows_alone(capsys):
    import datasets

    table = datasets.Dataset.from_list(ROWS)
    table.save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"text": row["text"].upper()})
    assert list(Path("one").glob("cache-*.arrow")) and texts_of(prepare("one")) == TEXTS
    datasets.DatasetDict(train=table.select([0, 1]), test=table.select([2])).save_to_disk("two")
    assert sorted(texts_of(prepare("two"))) == sorted(TEXTS)
    assert "trained on (1): two/test/data-00000" in capsys.readouterr().err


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
        ("a.jsonl", '{"prompt": "What is 1+1?", "completion": 2}', {"template": "{q}: {a}"}),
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
    write(f"data/{second}", "comment\nSo so\n" if second == "b.csv" else '{"comment": "So so"}')
    with pytest.raises(UserError, match=rf"{second}.*--column 'review\|"):
        prepare("data", column="review")
    assert texts_of(prepare("data", column="review|comment")) == ["It was good", "So so"]
    with pytest.raises(UserError, match=rf"(?s){second}.*does not fit, add --column"):
        prepare("data", template="{title}: {review}")
    both = prepare("data", template="{title}: {review}", column="comment")
    assert texts_of(both) == ["A film: It was good", "So so"]


def test_a_title_above_a_header_of_one_column_is_not_silently_the_header():
    path = write("a.csv", "Reviews\n\nreview\nIt was good.\nIt was bad.\n")
    with pytest.raises(UserError, match=r"ambiguous whether line 1 or line 3.*--column"):
        prepare(path)
    assert texts_of(prepare(path, column="review")) == ["It was good.", "It was bad."]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"split_on": "\\n"}, "the marker of --split-on never occurred. A shell passes"),
        ({"column": "text"}, "--column was not used"),
        ({"template": "{text}"}, "--template was not used"),
    ],
)
def test_an_option_that_did_nothing_is_named(options, warning, capsys):
    for _ in range(2):  # also when the store is found in the cache
        prepare(write("a.txt", "one\ntwo"), **options)
        assert f"Warning: {warning}" in capsys.readouterr().err
    prepare("a.txt", split_on="\n")
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["iso2022_jp", "iso2022_kr", "hz", "utf-7"])
def test_a_named_encoding_is_obeyed_though_its_bytes_are_ascii(encoding):
    write("notes/a.txt", "日本 文章\n".encode(encoding))
    write("notes/b.txt", "café")
    assert texts_of(prepare("notes", encoding=encoding)) == ["日本 文章\n", "café"]
    if encoding == "iso2022_jp":
        store = prepare("notes")
        assert texts_of(store)[0] == "日本 文章\n" and list(store.summary.guessed) == [encoding]


@pytest.mark.parametrize(
    ("names", "warns"),
    [
        (["wiki.train.raw", "wiki.test.raw"], True),
        (["train/0.txt", "validation/0.txt"], True),
        (["train-00000-of-00001.txt", "dev.txt"], True),
        (["train.py", "test_train.py", "test/a.py"], False),
        (["training notes.txt", "latest.txt", "test.txt"], False),
    ],
)
def test_held_out_files_that_are_trained_on_get_a_warning(names, warns, capsys):
    for name in names:
        write(f"data/{name}", name)
    prepare("data")
    assert ("--val, and leave a test set out with --exclude" in capsys.readouterr().err) == warns


def test_nanogpts_character_ids_are_not_passed_off_as_another_tokenizers(capsys):
    write("char/train.bin", np.arange(65, dtype="<u2").tobytes())
    write("char/meta.pkl", b"\x80\x04\x8c\x04itos")
    with pytest.raises(UserError, match=r"character ids.*--tokenizer char") as error:
        prepare("char", tokenizer="bpe:300")
    prepare("char", tokenizer="bytes")
    assert "gpt2" not in str(error.value) and "character ids" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "Reviews\n\nreview\nGood.\n", ["review", "Good."]),
        ("a.txt", "日本".encode("iso2022_jp"), ["\x1b$BF|K\\\x1b(B"]),
        ("a.jsonl", '{"text": "a"}\n"b"\n{"text": NaN}\n', ["a", "nan"]),
        ("a.jsonl", '{"prompt": "What is 1+1?", "completion": 2}', ["What is 1+1?"]),
    ],
)
def test_the_first_recipe_reads_as_the_runs_that_have_it_need(name, content, texts):
    assert texts_of(prepare(write(name, content), recipe=1, skip_broken=True)) == texts
