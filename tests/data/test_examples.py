"""From rows, conversations and pairs to records, and from records to packed rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.config.data import DataConfig
from lm.config.schema import Config
from lm.data import record_builder
from lm.data.packing import Packed, best_fit
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import open_store
from lm.data.template import Template
from lm.data.token_records import ANSWER
from lm.errors import UserError
from lm.objectives import objective_of
from lm.tokenizer.build import train_bpe
from tests.examples import records, spelled
from tests.helpers import edit_json, prepare, write, write_rows

QA = {"prompt": "Q: {q}\nA:", "answer": " {a}"}
END = "<|endoftext|>"


def sums(count, name="a.jsonl"):
    return write_rows(name, [{"q": f"{n}+1", "a": n + 1} for n in range(count)])


def test_only_answers_and_their_ends_are_scored_and_repeats_are_kept():
    path = write("a.csv", 'q,a\nWhy?,So\nWhy?,So\nList?,"[1, 2]"\nWho?,"[""Ann"", ""Bo""]"\n')
    assert spelled(prepare(path, **QA)) == [
        f"Q: List?\nA:[ [1, 2]{END}]",
        f'Q: Who?\nA:[ ["Ann", "Bo"]{END}]',
        *[f"Q: Why?\nA:[ So{END}]"] * 2,
    ]


def test_a_column_in_which_every_answer_is_a_list_gives_its_items():
    table = 'q,a\nWho?,"[""Ann"", ""Bo""]"\n' + "Which?,['x']\n" * 20
    assert set(spelled(prepare(write("a.csv", table), **QA))) == {
        f"Q: Who?\nA:[ Ann{END}]",
        f"Q: Who?\nA:[ Bo{END}]",
        f"Q: Which?\nA:[ x{END}]",
    }
    with pytest.raises(UserError, match="line 23: a is a text, where the first rows have lists"):
        prepare(write("a.csv", table + "Why?,So\n"), **QA)


@pytest.mark.parametrize(("prompt", "answer"), [("{q}", "{a}"), ("{q} ", "{a}"), ("{q}", " {a}")])
def test_a_prompt_has_the_ids_that_it_has_alone(prompt, answer):
    tokenizer = train_bpe(["the cat sat "] * 9, 270)
    path = write_rows("a.jsonl", [{"q": "the c", "a": "at"}, {"q": "the c", "a": "sat"}] * 2)
    config = DataConfig(sources=[str(path)], prompt=prompt, answer=answer)
    for record in records(prepare_corpus(config, tokenizer=tokenizer)):
        assert tuple(record.tokens[record.marks != ANSWER]) == tokenizer.encode_prompt("the c")
        assert tokenizer.decode(record.tokens[:-1].tolist()).count(" ") == 1 + (
            " " in prompt + answer
        )


@given(counts=st.lists(st.integers(1, 3), min_size=2, max_size=40), cut=st.integers(1, 40))
@pytest.mark.slow
def test_validation_never_shares_a_prompt_with_training(counts, cut):
    rows = [
        {"q": ("Case {}", "case  {}", "CASE {} ")[copy].format(n), "a": f"{n}-{copy}"}
        for copy in range(3)
        for n, count in enumerate(counts)
        if copy < count
    ]
    names = [
        write_rows(f"{n}.jsonl", part) for n, part in enumerate([rows[:cut], rows[cut:]]) if part
    ]
    store = prepare(*names, **QA)
    train, held = (
        {text.split("[")[1].split("-")[0] for text in spelled(store, side)} for side in (0, 1)
    )
    assert not train & held and len(records(store)) == len(rows)
    assert held or len(rows[cut:]) < 4


@pytest.mark.parametrize(("count", "held_out"), [(2, 1), (50, 5), (3000, 200)])
def test_how_many_prompts_are_held_out(count, held_out):
    assert len(records(prepare(sums(count), **QA), 1)) == held_out


def test_a_named_validation_set_takes_its_prompts_out_of_training(capsys):
    store = prepare(sums(9), val=[str(write("v.csv", "q,a\n3+1,four\n"))], **QA)
    assert spelled(store, 1) == [f"Q: 3+1\nA:[ four{END}]"] and len(records(store, 0)) == 8
    assert "tokens were left out of training" in capsys.readouterr().err


def test_pairs_go_by_line():
    write("a.fr", "un\r\n\r\ndeux\u2028trois\r\n\r\n".encode("utf-16"))
    write("a.en", "one\n\ntwo three")
    store = prepare(pairs=("a.fr", "a.en"))
    assert spelled(store) == [f"deux\u2028trois\n[two three{END}]", f"un\n[one{END}]"]
    store = prepare(pairs=("a.fr", "a.en"), prompt="French: {source} =", answer=" {target}")
    assert spelled(store)[1] == f"French: un =[ one{END}]"


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.csv": "q,b\n1,2\n"}, QA, "there is no column a .it has q, b"),
        ({"a.csv": "x,y\n1,2\n"}, QA, "has no column q or a.*Correct --prompt"),
        ({"a.csv": "q,a\nx,1\ny, \n"}, QA, r"a.csv, line 3: the answer is empty.*--skip-broken"),
        ({"a.jsonl": '{"q": "x", "a": []}'}, QA, "line 1: the answer is empty"),
        ({"a.jsonl": '{"q": null, "a": "x"}'}, QA, "line 1: the prompt is empty"),
        ({"a.jsonl": '{"q": "x", "a": "y"}'}, {"answers_only": True}, "no conversation.*--prompt"),
        ({"a.csv": "q,a\nx,['a' 'b']\n"}, QA, "no valid list"),
        ({"a.jsonl": '{"q": "x", "a": {"text": ["y"]}}'}, QA, r"one: \{a\.text\}"),
        ({"a.jsonl": '{"prompt": "", "completion": "y"}'}, {"answers_only": True}, "prompt is"),
        ({"a.txt": "prose"}, QA, "(?s)no examples in a.txt.*no tables"),
        ({"a": "1\n2\n3\n", "b": "1\n2\n"}, {"pairs": ("a", "b")}, "a has 3 lines and b has 2"),
        ({"a": "1\n2\n3\n", "b": "1\n\n3\n"}, {"pairs": ("a", "b")}, "b, line 2: it is blank"),
        ({"a": "1"}, {"pairs": ("a", "b")}, "b is not a file"),
    ],
)
def test_bad_examples_are_named(files, options, message):
    paths = [write(name, content) for name, content in files.items()]
    with pytest.raises(UserError, match=message):
        prepare(*[] if "pairs" in options else paths, **options)


def test_examples_that_are_too_long_are_counted_and_named():
    rows = [{"q": n, "a": "x" * (90 if n in (3, 7) else 2)} for n in range(20)]
    store = prepare(write_rows("a.jsonl", rows), **QA)
    settings = {"data.answers_only": True, "model.context": 128, "train.sequence_length": 32}
    datasets = objective_of(Config().changed(settings)).datasets(store)
    assert "2 of the 20 examples (10.0%) have more than 32 tokens" in datasets.notes[1]
    assert "a.jsonl, line 8, with 98; a.jsonl, line 4, with 98" in datasets.notes[1]
    assert "train.sequence_length=98 would hold them all" in datasets.notes[1]
    assert datasets.training.scored + datasets.validation[0].tokens == 18 * 4
    longer = Config().changed(settings | {"train.sequence_length": 98})
    assert len(objective_of(longer).datasets(store).notes) == 1


@given(sizes=st.lists(st.integers(1, 20), max_size=300))
def test_no_row_overflows_and_no_two_could_be_one(sizes):
    filled = np.bincount(best_fit(np.array(sizes, int), 20), sizes)
    assert filled.sum() == sum(sizes) and (filled <= 20).all() and (filled <= 10).sum() <= 1


def test_an_epoch_of_rows_has_each_example_once():
    store = prepare(sums(300), **QA)
    rows = Packed(store.train, store.train_marks, 64, "")
    found = [
        ids
        for row in rows
        for ids in np.split(row["tokens"], np.flatnonzero(row["marks"] == 2)[1:])
    ]
    assert sorted(map(tuple, found)) == sorted(tuple(r.tokens) for r in records(store, 0))
    assert rows.filled / len(rows) / 64 > 0.85


def test_a_store_of_examples_is_versioned_movable_and_whole_or_absent(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(record_builder.RecordWriter, "finish", None)
        with pytest.raises(TypeError):
            prepare(sums(30), out="store", **QA)
    with pytest.raises(UserError, match="unfinished"):
        open_store(Path("store"))
    expected = spelled(prepare("a.jsonl", out="store", **QA))
    shutil.move("store", "moved")
    assert spelled(prepare("moved", answers_only=True)) == expected
    assert len(list(Path("moved").glob("*-?-*"))) == 4
    assert json.loads(Path("moved/lm-store.json").read_text())["format_version"] == 4
    with pytest.raises(UserError, match=r"store of examples.*--answers-only"):
        prepare("moved")
    with pytest.raises(UserError, match="other templates"):
        prepare("moved", prompt="{q}", answer=" {a}")
    write(marks := next(Path("moved").glob("*.marks")), marks.read_bytes()[::-1])
    with pytest.raises(UserError, match="checksum"):
        open_store(Path("moved"))
    edit_json("moved/lm-store.json", "train_marks", [])
    with pytest.raises(UserError, match="train_marks"):
        open_store(Path("moved"))


def test_an_input_fills_the_template():
    one, two = Template(prompt="<{q}>"), Template(prompt="{ask}|{about.text}|{ask}")
    assert one.prompt_for('{"q": "x"}') == "<x>" and two.prompt_for("{x}") == "{x}||{x}"
    assert two.prompt_for('{"Ask": "a", "about": {"text": "b"}}') == "a|b|a"
    assert Template(prompt="<{q}>").prompt_for('{"name": "x"}') == '<{"name": "x"}>'
    for mistyped in ('{"aks": "a"}', '{"ask": "a",}'):
        with pytest.raises(UserError, match=r"Did you mean ask|not valid"):
            two.prompt_for(mistyped)
    with pytest.raises(UserError, match=r"no column abuot.*about"):
        two.prompt_for('{"ask": "a", "abuot": "b"}')
