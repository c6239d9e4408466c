"""From rows, conversations and pairs to records, and from records to packed rows."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.config.schema import Config, DataConfig
from lm.data import record_builder
from lm.data.corpus import datasets_of
from lm.data.packing import Packed, best_fit
from lm.data.prepare import prepare_corpus
from lm.data.readers.templates import Template
from lm.data.records import ANSWER
from lm.data.store.manifest import open_store
from lm.errors import UserError
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.build import train_bpe
from lm.tokenizer.chat import encode_chat
from tests.helpers import edit_json, prepare, write, write_rows

QA = {"prompt": "Q: {q}\nA:", "answer": " {a}"}
END = "<|endoftext|>"


def records(store, *sides):
    packed = [
        Packed((store.train, store.validation)[side], store.marks[side], 10**6, "")
        for side in sides or (0, 1)
    ]
    return [each.record(n) for each in packed for n in each.fitting]


def spelled(store, *sides):
    """Each record, with brackets around what is scored."""

    def spell(record):
        edges = [0, *(edge for span in record.answers() for edge in span)]
        parts = [store.tokenizer.decode(ids.tolist()) for ids in np.split(record.tokens, edges[1:])]
        return "".join(f"[{part}]" if n % 2 else part for n, part in enumerate(parts))

    return sorted(map(spell, records(store, *sides)))


def sums(count, name="a.jsonl"):
    return write_rows(name, [{"q": f"{n}+1", "a": n + 1} for n in range(count)])


def test_only_answers_and_their_ends_are_scored_and_repeats_are_kept():
    path = write("a.csv", 'q,a\nWhy?,So\nWhy?,So\nList?,"[1, 2]"\nWho?,"[""Ann"", ""Bo""]"\n')
    assert spelled(prepare(path, **QA)) == [
        f"Q: List?\nA:[ [1, 2]{END}]",
        f"Q: Who?\nA:[ Ann{END}]",
        f"Q: Who?\nA:[ Bo{END}]",
        *[f"Q: Why?\nA:[ So{END}]"] * 2,
    ]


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


CHAT = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", *["user", "assistant"] * 2], ["Be", "a", "b", END, "d"], strict=True
    )
]
TURNS = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ BODY }}" + END + "\n{% endfor %}"
    "{{ '<a>' if add_generation_prompt }}"
)


def conversations(template):
    tokenizer = byte_tokenizer().with_metadata(chat_template=template)
    config = DataConfig(
        sources=[str(write_rows("a.jsonl", [{"messages": CHAT}]))], answers_only=True
    )
    return prepare_corpus(config, tokenizer=tokenizer)


def test_the_assistants_turns_are_scored_after_the_prompts_that_sampling_gives():
    store = conversations(TURNS.replace("BODY", "m.content"))
    assert spelled(store) == [f"<s>Be{END}\n<u>a{END}\n<a>[b{END}]\n<u>{END}{END}\n<a>[d{END}]"]
    [record] = records(store)
    for turn, (start, _) in zip((2, 4), record.answers(), strict=True):
        assert record.tokens[:start].tolist() == encode_chat(store.tokenizer, CHAT[:turn])
    assert (record.tokens == 256).sum() == 5  # What the user typed stays text.


def test_a_template_that_rewrites_earlier_turns_gives_a_record_for_each():
    body = "m.content | upper if loop.last and m.role == 'assistant' else m.content"
    assert [
        text.split("<u>a")[1] for text in spelled(conversations(TURNS.replace("BODY", body)))
    ] == [
        f"{END}\n<a>[B{END}]",
        f"{END}\n<a>b{END}\n<u>{END}{END}\n<a>[D{END}]",
    ]


def test_a_base_models_turn_ends_where_its_template_says_and_on_any_day():
    plain = byte_tokenizer()
    tokenizer = replace(
        plain,
        tokens=(*plain.tokens, b"<end>"),
        special=frozenset({256, 257}),
        added=frozenset({257}),
    )
    body = "{{ strftime_now('%Y') }}" + TURNS.replace("BODY", "m.content").replace(END, "<end>")
    chat = [*CHAT[1:3], {"role": "user", "content": "c"}, CHAT[4] | {"weight": 0}, *CHAT[1:3]]
    config = DataConfig(sources=[str(write_rows("a.jsonl", [chat]))], answers_only=True)
    store = prepare_corpus(config, tokenizer=tokenizer.with_metadata(chat_template=body))
    first = "<u>a<end>\n<a>[b<end>]"
    assert spelled(store) == [f"2024{first}\n<u>c<end>\n<a>d<end>\n{first}"]
    assert store.tokenizer.end_ids == {256, 257}


def test_a_model_with_no_chat_template_gets_a_plain_one():
    assert spelled(conversations(None)) == [
        f"System: Be\n\nUser: a\n\nAssistant:[ b{END}]User: {END}\n\nAssistant:[ d{END}]"
    ]


def test_examples_that_are_too_long_are_counted_and_named():
    rows = [{"q": n, "a": "x" * (90 if n in (3, 7) else 2)} for n in range(20)]
    store = prepare(write_rows("a.jsonl", rows), **QA)
    settings = {"data.answers_only": True, "model.context": 128, "train.sequence_length": 32}
    datasets = datasets_of(store, Config().changed(settings))
    assert "(2): a.jsonl, line 8, with 98; a.jsonl, line 4, with 98" in datasets.notes[1]
    assert "train.sequence_length=98 would hold them all" in datasets.notes[1]
    assert datasets.training.scored + datasets.validation[0].tokens == 18 * 4
    longer = Config().changed(settings | {"train.sequence_length": 98})
    assert len(datasets_of(store, longer).notes) == 1


@given(sizes=st.lists(st.integers(1, 20), max_size=300))
def test_no_row_overflows_and_no_two_could_be_one(sizes):
    filled = np.bincount(best_fit(np.array(sizes, int), 20), sizes)
    assert filled.sum() == sum(sizes) and (filled <= 20).all() and (filled <= 10).sum() <= 1


def test_an_epoch_of_rows_has_each_example_once():
    store = prepare(sums(300), **QA)
    rows = Packed(store.train, store.marks.train, 64, "")
    found = [
        ids
        for row in rows
        for ids in np.split(row["tokens"], np.flatnonzero(row["marks"] == 2)[1:])
    ]
    assert sorted(map(tuple, found)) == sorted(tuple(r.tokens) for r in records(store, 0))
    assert rows.filled / len(rows) / 64 > 0.85


def test_a_store_of_examples_is_versioned_movable_and_whole_or_absent(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(record_builder, "_closed", None)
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
