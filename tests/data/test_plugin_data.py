"""Sources, table formats and example formats from a user's own file."""

import gzip
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import lm
from lm import registry
from lm.config.data import DataConfig
from lm.config.portable import portable
from lm.data.names import short_name
from lm.data.prepare import prepare_corpus
from lm.ingest.readers.tables import FORMATS
from lm.objectives import OBJECTIVES
from lm.runs.folder import RunFolder
from lm.training.setup.resolve import resolve_run
from tests import test_plugins
from tests.examples import spelled
from tests.helpers import QUICK, prepare, prose, texts_of, write, write_rows

forget = test_plugins.forget  # a fixture

SQLITE = """
import sqlite3
from contextlib import closing
from lm import plugin

@plugin.source("sqlite")
class Sqlite(plugin.RowSource):
    def rows(self):
        with closing(sqlite3.connect(self.address)) as database:
            for title, text in database.execute("SELECT title, text FROM notes ORDER BY rowid"):
                yield {"title": title, "text": text}
"""
ECHO = """
from lm import plugin

@plugin.source("echo")
class Echo(plugin.RowSource):
    def rows(self):
        return [{"text": self.address.partition("@")[0].rpartition(":")[2]}]
"""
COLONS = """
from lm import plugin

@plugin.table_format("colons")
def read(file):
    for line in file.read().decode().splitlines():
        title, text = line.split(":")
        yield {"title": title, "text": text}
"""
RIDDLES = """
from lm import plugin

class Riddles(plugin.Prompted):
    name = "riddles"
    answer_columns = ("solution",)

    def held_out_by(self, example):
        return example.answers[0]

@plugin.objective("riddles")
class OnRiddles(plugin.Causal):
    example_format = property(lambda self: Riddles(self.config.data))
"""


def load(code):
    registry.load_plugin(str(write("mine.py", code)))


def add_notes(*notes):
    with closing(sqlite3.connect("notes.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS notes (title, text)")
        database.executemany("INSERT INTO notes VALUES (?, ?)", notes)


def shown(source, **options):
    return sorted(item["text"] for item in lm.inspect(source, tokenizer="bytes", **options))


def test_a_sources_rows_are_read_as_a_tables_are():
    load(SQLITE)
    add_notes(("Cats", "They purr."), ("Dogs", "They bark."))
    held = {"val": str(write("held.txt", "Other")), "split": "train"}
    assert shown("sqlite:notes.db", **held) == ["They bark.", "They purr."]
    assert shown("sqlite:notes.db", column="title", **held) == ["Cats", "Dogs"]
    store = prepare("sqlite:notes.db", prompt="{title}? ", answer="{text}")
    assert spelled(store) == ["Cats? [They purr.<|endoftext|>]", "Dogs? [They bark.<|endoftext|>]"]
    with pytest.raises(lm.UserError, match=r"sqlite:notes\.db, row 1: there is no column body"):
        prepare("sqlite:notes.db", column="body")
    assert short_name("sqlite:data/notes.db") == "notes"
    assert portable("sqlite:/home/me/notes.db") == "sqlite:notes.db"


def test_other_rows_or_other_code_are_tokenized_again(forget):
    load(SQLITE)
    add_notes(("Cats", "They purr."))
    first = prepare("sqlite:notes.db").key
    assert prepare("sqlite:notes.db").key == first
    add_notes(("Dogs", "They bark."))
    second = prepare("sqlite:notes.db").key
    forget()
    load(SQLITE + "# edited\n")
    assert len({first, second, prepare("sqlite:notes.db").key}) == 3


def test_a_prefix_that_nobody_added_is_refused_unless_a_file_is_so_named():
    with pytest.raises(lm.UserError, match=r"no source has the prefix sqlite.*--plugin"):
        prepare("sqlite:notes.db")
    assert "".join(texts_of(prepare(write("notes:old.txt", "Some words.")))).endswith("words.")
    with pytest.raises(lm.UserError, match="adds the source hf, and lm has one already"):
        load(SQLITE.replace('"sqlite"', '"hf"'))


def test_a_source_gets_its_password_and_no_store_does():
    load(ECHO)
    store = prepare("echo://me:sesame@example.invalid/notes")
    assert "".join(texts_of(store)).endswith("sesame")
    assert b"sesame" not in (store.folder / "lm-store.json").read_bytes()


def test_a_row_must_be_a_dict():
    load(ECHO.replace("return [{", "return ['text', {"))
    with pytest.raises(lm.UserError, match="echo:a, row 1: the plug-in gave a str"):
        prepare("echo:a")


@pytest.mark.slow
def test_a_run_asks_for_its_source_to_resume_and_not_to_be_used(forget):
    load(SQLITE)
    add_notes(("Long", prose(1000)))
    lm.train(data="sqlite:notes.db", out="run", overrides=QUICK, stop_at=1, devices=1)
    [record] = RunFolder(Path("run")).record().plugins
    assert (record.plugin, record.kind, record.name) == ("mine.py", "source", "sqlite")
    forget()
    with pytest.raises(lm.UserError, match=r"needs the source sqlite from the plug-in mine\.py"):
        resolve_run(None, "sqlite:notes.db", "run", None, QUICK)
    assert next(lm.inspect("run"))["source"] == "sqlite:notes.db"


@pytest.fixture
def own_table_formats():
    yield
    FORMATS.pop(".colons", None)


def test_a_table_format_reads_files_by_their_ending(forget, own_table_formats):
    write("notes/a.colons.gz", gzip.compress(b"Cats:They purr.\nDogs:They bark.\n"))
    options = {"prompt": "{title}? ", "answer": "{text}"}
    load(COLONS)
    store = prepare("notes", **options)
    assert spelled(store) == ["Cats? [They purr.<|endoftext|>]", "Dogs? [They bark.<|endoftext|>]"]
    forget()
    load(COLONS.replace('"text": text', '"text": text.upper()'))
    assert "PURR" in spelled(prepare("notes", **options))[0]
    with pytest.raises(lm.UserError, match=r"b\.colons is damaged"):
        prepare(write("b.colons", "no colon"))


def riddles_format(**options):
    rows = [{"prompt": f"Riddle {n}", "solution": f"Solution {n % 10}"} for n in range(40)]
    table = str(write_rows("riddles.jsonl", rows))
    config = resolve_run(None, table, "run", None, QUICK | {"train.objective": "riddles"}).config
    example_format = OBJECTIVES["riddles"](config).example_format
    return replace(example_format, data=config.data.model_copy(update=options))


def test_a_format_chooses_its_key_and_its_code_is_in_the_stores(forget):
    load(RIDDLES)
    store = prepare_corpus(riddles_format())
    [solution] = {text.partition("[")[2] for text in spelled(store, 1)}
    assert len(spelled(store, 1)) == 4 and solution not in "".join(spelled(store, 0))
    assert prepare_corpus(riddles_format()).key == store.key
    forget()
    load(RIDDLES + "# edited\n")
    assert prepare_corpus(riddles_format()).key != store.key


def test_a_plugins_store_describes_itself_and_serves_no_other_format(forget):
    load(RIDDLES)
    folder = str(prepare_corpus(riddles_format()).folder)
    assert str(prepare_corpus(riddles_format(sources=(folder,))).folder) == folder
    answers = str(prepare("riddles.jsonl", prompt="{prompt}\n", answer="{solution}").folder)
    with pytest.raises(lm.UserError, match="is a store of examples"):
        prepare_corpus(riddles_format(sources=(answers,)))
    forget()
    assert next(lm.inspect(folder))["scored"][0].startswith(" Solution")
    with pytest.raises(lm.UserError, match="holds riddles, and this needs answers"):
        prepare_corpus(DataConfig(sources=folder, answers_only=True, tokenizer="bytes"))


def test_a_table_formats_test_file_is_left_out_as_a_csvs_is():
    load(COLONS)
    write(
        "set/data.colons", "".join(f"{n}:{prose(8, n).replace(chr(10), '')}\n" for n in range(20))
    )
    write("set/test.colons", "0:a secret answer\n")
    texts = texts_of(prepare("set", column="text"))
    assert len(texts) == 20 and "a secret answer" not in texts
