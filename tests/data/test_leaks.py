"""No validation text is training text too. The reference compares words, and lm letters."""

import os
import random
import re
import resource
import string
import textwrap
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data.leaks import blocks, ranges, shingles
from lm.data.leaks.letters import Speller
from lm.data.token_records import Records
from lm.errors import UserError
from lm.tokenizer.bpe import byte_tokenizer, with_end_of_text
from tests.helpers import edit_json, ids_of, prepare, write, write_rows

_DRAW = random.Random(0)
WORDS = ["".join(_DRAW.choices(string.ascii_lowercase, k=_DRAW.randint(2, 7))) for _ in range(900)]


def story(seed, words=60):
    return " ".join(random.Random(seed).choices(WORDS, k=words)) + "."


def reworded(text, seed=0, every=25):
    words = text.split(" ")
    return " ".join(f"new{seed}" if (n + 7 * seed) % every == 0 else w for n, w in enumerate(words))


def rows(name, texts):
    return str(write_rows(name, [{"text": text} for text in texts]))


def documents(store, tokens):
    return [text for text in store.tokenizer.decode(ids_of(tokens)).split("<|endoftext|>") if text]


def most_seen(store, training=None):
    """Of any held-out document, the largest share of its four-word phrases that training has."""

    def phrases(text):
        words = re.findall(r"\w+", text.lower())
        return set(zip(words, words[1:], words[2:], words[3:], strict=False))

    trained = set().union(*map(phrases, training or documents(store, store.train)))
    held = list(filter(None, map(phrases, documents(store, store.validation))))
    assert held
    return max(len(each & trained) / len(each) for each in held)


def examples(store, side):
    records = Records(getattr(store, side), getattr(store, f"{side}_marks"))
    found = (records.record(n).tokens.tolist() for n in range(len(records.counts)))
    return [store.tokenizer.decode(ids) for ids in found]


def changes(store):
    summary = store.summary
    return summary.moved_to_training, summary.moved_to_validation, summary.left_out_of_training


FORMS = {
    "a space": lambda text: text + " ",
    "a newline": lambda text: text + "\n",
    "capitals": str.upper,
    "quotation marks": lambda text: f"“{text}”".replace(" a", " ‘a"),
    "wrapping": lambda text: textwrap.fill(text, 30).replace("\n", "\r\n> "),
    "a header": lambda text: f"Monday 4 March 2024, from the editor\n\n{text}",
    "a few words": reworded,
}


@pytest.mark.parametrize("form", FORMS)
def test_versions_of_a_document_are_on_one_side_and_none_is_lost(form):
    texts = [story(n) for n in range(120)]
    texts += map(FORMS[form], texts[:])
    store = prepare(rows("a.jsonl", texts))
    assert most_seen(store) < 0.1
    assert sorted(documents(store, store.train) + documents(store, store.validation)) == sorted(
        texts
    )
    assert 0.04 < len(store.validation) / len(store.train) < 0.2
    assert "were moved to training" in "\n".join(store.describe())


@pytest.mark.parametrize("form", FORMS)
def test_a_given_set_stays_whole_and_only_its_twins_leave_training(form):
    held, others = [story(n) for n in range(5)], [story(n) for n in range(5, 30)]
    twins = list(map(FORMS[form], held))
    store = prepare(rows("a.jsonl", twins + others), val=[rows("v.jsonl", held)])
    assert documents(store, store.validation) == held and documents(store, store.train) == others
    assert changes(store) == (0, 0, sum(1 + len(text.encode()) for text in twins))


@pytest.mark.parametrize("before", ["", "2024-01-0{}  "])
def test_short_twins_are_told_from_their_look_alikes(before):
    texts = [
        f"Entry {n}: the tide at pier {n * 7 % 31} rose by {n * 13 % 97} centimetres."
        for n in range(200)
    ]
    both = [before.format(n) + text + " " * n for n in (1, 2) for text in texts]
    store = prepare(rows("a.jsonl", both))
    train, held = (
        [re.search(r"Entry \d+", text)[0] for text in documents(store, side)]
        for side in (store.train, store.validation)
    )
    assert len(held) >= 20 and len(train) + len(held) == 400 and not set(train) & set(held)


@pytest.mark.parametrize("versions", [2, 4, 30])
def test_of_a_long_documents_versions_the_same_part_is_held_out(versions):
    for n in range(versions):
        write(f"notes/{n:02}.txt", f"Version {n}\n" + reworded(story(0, 1500), n, every=150))
    store = prepare("notes")
    assert most_seen(store) < 0.2 and 0.05 < len(store.validation) / len(store.train) < 0.25


def test_an_excerpt_is_cut_out_of_the_file_that_has_it():
    first, excerpt, last = (story(n, 700) for n in range(3))
    store = prepare(write("a.txt", f"{first} {excerpt} {last}"), val=[str(write("v.txt", excerpt))])
    before, after = documents(store, store.train)
    assert before[:-3] == first[: len(before) - 3] and len(before) > len(first) - 3
    assert last.endswith(after[3:]) and len(after) > len(last) - 3
    assert documents(store, store.validation) == [excerpt]


def test_a_held_out_text_that_is_spread_over_many_documents_is_found():
    lines = [story(n, 12) for n in range(300)]
    store = prepare(rows("a.jsonl", lines), val=[str(write("v.txt", "\n".join(lines[50:100])))])
    assert documents(store, store.train) == lines[:50] + lines[100:]


@pytest.mark.parametrize("count", [15, 250])
def test_a_shared_template_is_no_leak(count):
    texts = [f"{story(-1, 90)}\n{story(n + 2, 25)}" for n in range(count)]
    assert changes(prepare(rows("a.jsonl", texts))) == (0, 0, 0)
    assert changes(prepare(rows("b.jsonl", texts[3:]), val=[rows("v.jsonl", texts[:3])])) == (
        0,
        0,
        0,
    )


def test_shared_phrases_are_no_leak():
    draw, phrases = random.Random(0), [story(n, 9) for n in range(400)]
    texts = [" ".join(draw.sample(phrases, 12)) for _ in range(100)]
    assert changes(prepare(rows("a.jsonl", texts))) == (0, 0, 0)


@pytest.mark.parametrize("texts", [["It was good", "So so"], ["xaa"], ["...", "?!" * 20]])
def test_the_last_few_letters_of_a_corpus_are_no_twin(texts):
    assert changes(prepare(rows("a.jsonl", texts))) == (0, 0, 0)


@pytest.mark.parametrize("words", [6, 8])
@pytest.mark.parametrize("forms", [("{}", "2024-01-01 {}"), ("1/2/2023 {}", "11/12/2024: {} ")])
def test_rows_of_a_few_words_are_twins_under_any_date(words, forms):
    texts = [story(n, words) for n in range(150)]
    store = prepare(rows("a.jsonl", [form.format(text) for form in forms for text in texts]))
    assert most_seen(store) < 0.3


def test_chats_that_are_read_as_text_are_twins_too():
    write_rows("a.jsonl", [chat(f"Q{n}?", f"A{n}.", "Be brief.") for n in range(4)])
    write_rows("v.jsonl", [chat(f"Q{n}?", f"A{n}.") for n in range(2)])
    store = prepare("a.jsonl", val=["v.jsonl"])
    assert [re.search(r"Q\d", text)[0] for text in documents(store, store.train)] == ["Q2", "Q3"]


def test_lines_that_were_drawn_from_a_file_are_cut_out_of_it():
    lines = [story(n, 12) for n in range(400)]
    held = "\n".join(random.Random(0).sample(lines, 40))
    store = prepare(write("a.txt", "\n".join(lines)), val=[str(write("v.txt", held))])
    assert most_seen(store) < 0.1 and len(store.train) > 0.75 * len("\n".join(lines))


def test_a_line_that_an_unrelated_text_shares_with_a_twin_stays():
    line = story(0, 10)
    held, other = f"{line}\n{story(1, 90)}", f"{story(2, 90)}\n{line}\n{story(3, 90)}"
    store = prepare(rows("a.jsonl", [held + " ", other]), val=[rows("v.jsonl", [held])])
    assert documents(store, store.train) == [other]


def test_many_copies_under_other_date_lines_are_no_template():
    dated = [f"Posted on {n} May by user {7919 * n}\n{story(n % 12)}" for n in range(300)]
    assert most_seen(prepare(rows("a.jsonl", dated))) < 0.2


def test_many_edited_versions_of_short_documents_are_no_template():
    texts = [reworded(story(n % 12, 150), n, every=70) for n in range(360)]
    assert most_seen(prepare(rows("a.jsonl", texts))) < 0.2


def test_a_form_with_other_entries_is_no_twin():
    def letter(n):
        return " ".join(f"{story(-part, 25)} {story(10 * n + part, 1)}" for part in range(1, 5))

    val = [rows("v.jsonl", map(letter, range(1, 11)))]
    assert changes(prepare(rows("a.jsonl", map(letter, range(11, 200))), val=val)) == (0, 0, 0)


def test_many_twins_need_few_open_files():
    texts = [story(n, 12) for n in range(600)]
    val = [rows("v.jsonl", map(str.upper, texts[::2]))]
    path, limits = rows("a.jsonl", texts), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        store = prepare(path, val=val)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert documents(store, store.train) == texts[1::2]


def test_a_file_that_only_looks_like_a_validation_set_is_named():
    write("notes/a.txt", story(0, 2000))
    write("notes/validation.txt", "Check the forms.")
    with pytest.raises(UserError, match=r"validation\.txt is named as a validation set"):
        prepare("notes")


def test_a_phrase_said_over_and_over_keeps_its_split_but_two_copies_of_a_line_have_none():
    store = prepare(write("a.txt", "the quick brown fox jumps over the lazy dog. " * 300))
    assert changes(store) == (0, 0, 0)
    with pytest.raises(UserError, match="Nothing is left for training"):
        prepare(rows("b.jsonl", [story(0) + " "]), val=[rows("v.jsonl", [story(0)])])


@pytest.mark.parametrize("layout", ["text and a store", "a store and text", "two stores", "ids"])
def test_tokens_are_compared_too(layout):
    texts = [story(n) for n in range(40)]
    everything, some = rows("all.jsonl", texts), rows("some.jsonl", texts[26:])
    stores = prepare(everything, out="all"), prepare(some, out="some")
    if layout == "ids":
        for name, store in zip(("train", "val"), stores, strict=True):
            write(f"ids/{name}.bin", np.array(ids_of(store.train), "<u2").tobytes())
    store = {
        "text and a store": lambda: prepare(everything, val=["some"]),
        "a store and text": lambda: prepare("all", val=[some]),
        "two stores": lambda: prepare("all", prepare(rows("c.jsonl", texts[::-1]), out="c").folder),
        "ids": lambda: prepare("ids"),
    }[layout]()
    assert most_seen(store) < 0.1 and store.summary.left_out_of_training > 0
    assert set(texts[5:26]) <= set(documents(store, store.train))


def test_a_store_from_an_earlier_reader_is_split_again_and_left_as_it_is(monkeypatch):
    texts = [story(n) + end for end in ("", " ") for n in range(20)]
    with monkeypatch.context() as patch:
        patch.setattr("lm.data.prepare.separate", lambda sources, *_: sources)
        old = prepare(rows("a.jsonl", texts), out="old")
    edit_json("old/lm-store.json", "reader", 2)
    new = prepare("old")
    assert most_seen(old) == 1 and most_seen(new) < 0.1 and new.folder != old.folder
    assert prepare("old").fingerprint == new.fingerprint
    prepare(rows("b.jsonl", texts[:20]), out="clean")
    edit_json("clean/lm-store.json", "reader", 2)
    assert prepare("clean").folder.name == "clean"


def test_a_sampled_index_and_small_blocks_find_the_same_twins(monkeypatch):
    for name, value in {"INDEXED": 100, "SEARCHED": 100}.items():
        monkeypatch.setattr(shingles, name, value)
    monkeypatch.setattr(blocks, "BLOCK", 5000)
    held, others = [story(n, 200) for n in range(20)], [story(n, 200) for n in range(20, 60)]
    mixed = [text for pair in zip(map(str.upper, held), others, strict=False) for text in pair]
    store = prepare(rows("a.jsonl", mixed + others[20:]), val=[rows("v.jsonl", held)])
    assert most_seen(store) < 0.3 and set(others) <= set(documents(store, store.train))


@pytest.mark.parametrize(
    "text, twin",
    [
        ("Straße, café: ﬁn", "STRASSE cafe\u0301 FIN"),
        ("Ёжик в тумане", "ЁЖИК\u00a0В—ТУМАНЕ"),
        ("雨の道を歩く。", "雨の道\nを歩く"),
        ("한국어", unicodedata.normalize("NFD", "한국어")),
        ("exam-\nple ＡＢＣ", "example abc"),
    ],
)
def test_other_spellings_have_the_same_letters(text, twin):
    def letters(text):
        return Speller(byte_tokenizer()).spell(np.array(list(text.encode()))).letters.tolist()

    assert letters(text) == letters(twin) != letters(text[1:])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_tokens_of_any_length_spell_their_letters(ids):
    pieces = [b"A", b" ,", b"Sixteen-letters-xy", b"Seventeen letters x", b"long" * 20]
    letters = Speller(with_end_of_text("bpe", ".", pieces)).spell(np.array(ids)).letters
    text = b"".join([*pieces, b"\0"][n] for n in ids)
    assert letters.tobytes() == re.sub(rb"[^a-z\0]", b"", text.lower())


def chat(question, answer, *system):
    turns = [*(("system", text) for text in system), ("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def test_a_chat_without_its_system_turn_is_the_same_chat():
    write_rows("a.jsonl", [chat(f"Q{n}?", f"A{n}.", "Be brief.") for n in range(4)])
    write_rows("v.jsonl", [chat(f"q{n}?", f"A{n}.") for n in range(2)])
    store = prepare("a.jsonl", val=["v.jsonl"], answers_only=True)
    assert [re.search(r"Q\d", text)[0] for text in examples(store, "train")] == ["Q2", "Q3"]


def test_chats_that_share_an_instruction_or_a_question_are_not_twins():
    long = [chat(f"What is {n} and {n}?", f"It is {2 * n}.", story(0, 120)) for n in range(6)]
    asking = [chat("Summarize.", story(-n, 5), story(n, 30)) for n in range(1, 7)]
    for n, chats in enumerate((long, asking)):
        train, held = write_rows(f"{n}.jsonl", chats[2:]), write_rows(f"v{n}.jsonl", chats[:2])
        assert changes(prepare(train, val=[str(held)], answers_only=True)) == (0, 0, 0)


def test_of_chats_with_a_few_system_turns_only_those_with_a_held_out_answer_leave():
    chats = [chat(story(n, 8), story(1000 + n, 40), story(2000 + n % 10, 150)) for n in range(60)]
    again = chat("Say it in other words.", story(1000, 40), story(2000, 150))
    write_rows("v.jsonl", [*chats[50:], again])
    store = prepare(write_rows("a.jsonl", chats[:50]), val=["v.jsonl"], answers_only=True)
    trained = examples(store, "train")
    assert len(trained) == 49 and not any(story(1000, 40) in text for text in trained)


def test_a_pair_in_the_other_order_is_the_same_pair():
    lines = [f"left {n},right {n},{n % 2}\nright {n},left {n},{n % 2}\n" for n in range(30)]
    table = write("a.csv", "a,b,label\n" + "".join(lines))
    store = prepare(table, column="a", second_column="b", label="label")
    train, held = (
        [re.search(r"\d+", text)[0] for text in examples(store, side)]
        for side in ("train", "validation")
    )
    assert held and len(train) + len(held) == 60 and not set(train) & set(held)


def test_questions_on_one_long_passage_stay_together():
    asked = [{"q": f"{story(n // 3)} Question {n}?", "a": f"Answer {n}"} for n in range(150)]
    store = prepare(write_rows("a.jsonl", asked), prompt="{q}\n", answer="{a}")
    train, held = ([text[:40] for text in examples(store, s)] for s in ("train", "validation"))
    assert held and len(train) + len(held) == 150 and not set(train) & set(held)


def test_new_questions_on_all_the_known_passages_leave_training_as_it_is():
    asked = [
        {"q": f"{story(n % 9)} {story(100 + n, 5)}?", "a": story(200 + n, 3)} for n in range(54)
    ]
    val = [str(write_rows("v.jsonl", asked[45:]))]
    store = prepare(write_rows("a.jsonl", asked[:45]), val=val, prompt="{q}\n", answer="{a}")
    assert changes(store) == (0, 0, 0)


def test_questions_that_have_one_stock_answer_are_not_twins():
    asked = [{"q": story(100 + n, 9), "a": story(n % 8, 40)} for n in range(64)]
    options = {"prompt": "{q}\n", "answer": "{a}"}
    assert changes(prepare(write_rows("all.jsonl", asked), **options)) == (0, 0, 0)
    val = [str(write_rows("v.jsonl", asked[47:]))]
    store = prepare(write_rows("a.jsonl", asked[:48]), val=val, **options)
    assert len(examples(store, "train")) == 47


def test_a_question_that_differs_in_a_word_and_has_its_own_answer_is_no_twin():
    def asked(house):
        return {"q": f"In the old chronicles of the north, who founded House {house}?", "a": house}

    write_rows("a.jsonl", [asked("Ash"), *({"q": story(n), "a": "no"} for n in range(9))])
    val = [str(write_rows("v.jsonl", [asked("Elm")]))]
    assert changes(prepare("a.jsonl", val=val, prompt="{q}\n", answer="{a}")) == (0, 0, 0)


@pytest.mark.parametrize("options", [{}, {"prompt": "{text}\n", "answer": "{more}"}])
def test_validation_files_validate_their_own_source_and_test_files_are_left_out(options):
    for name, first in {"train": 0, "validation": 4, "test": 20}.items():
        found = [{"text": story(n, 9), "more": "yes"} for n in range(first, first + 6)]
        write_rows(f"set/{name}.jsonl", found)
    write_rows("other.jsonl", [{"text": story(n, 9), "more": "no"} for n in range(30, 50)])
    store = prepare("set", "other.jsonl", **options)
    ours, other = store.by_source()

    def stories(tokens):
        text = store.tokenizer.decode(ids_of(tokens))
        return [n for n in range(50) if story(n, 9) in text]

    assert (stories(ours.train), stories(ours.validation)) == ([0, 1, 2, 3], [4, 5, 6, 7, 8, 9])
    assert other.validation and not set(range(20, 26)) & set(stories(store.train))


_SETS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=5)


@given(_SETS, _SETS)
def test_ranges_behave_as_sets(first, second):
    def members(pairs):
        return {n for start, stop in pairs for n in range(start, stop)}

    a, b = (ranges.union(np.array(each, int).reshape(-1, 2)) for each in (first, second))
    assert members(ranges.union(a, b)) == members(first) | members(second)
    assert members(ranges.difference(a, b)) == members(first) - members(second)
    assert members(ranges.between(a, 5, 20) + 5) == members(first) & set(range(5, 20))
    assert set(np.flatnonzero(ranges.contain(a, np.arange(31)))) == members(first)
    assert ranges.size(a) == len(members(first))
