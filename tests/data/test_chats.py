"""Chat rows: which turns are learned, after what, and what becomes of each field.

`tests/parity/test_chat_templates.py` does the same for real templates.
"""

import json
from dataclasses import replace

import pytest

from lm.config.data import DataConfig
from lm.data.prepare import prepare_corpus
from lm.errors import UserError
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.chat import encode_chat
from tests.examples import records, spelled
from tests.helpers import prepare, write, write_rows

END = "<|endoftext|>"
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
    assert store.tokenizer.decode(encode_chat(store.tokenizer, CHAT[1:2])) == "2024<u>a<end>\n<a>"


def test_a_model_with_no_chat_template_gets_a_plain_one():
    assert spelled(conversations(None)) == [
        f"System: Be\n\nUser: a\n\nAssistant:[ b{END}]User: {END}\n\nAssistant:[ d{END}]"
    ]


PLAIN = TURNS.replace("BODY", "m.content").replace("\n", "")
KNOWN_ROLES = PLAIN.replace(
    "in messages", "in messages if m.role in ('system', 'user', 'assistant')"
)
REASONS = PLAIN.replace(
    "m.content",
    "('<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant') ~ m.content",
)
OPENS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "'<a>'", "'<a><think>'"
)


def user(text="q", **more):
    return {"role": "user", "content": text, **more}


def reply(text="a", **more):
    return {"role": "assistant", "content": text, **more}


def chat(*turns, **more):
    return {"messages": list(turns or [user(), reply()]), **more}


def learned(*rows, template=PLAIN, **options):
    """With `|` for the end of a turn."""
    tokenizer = byte_tokenizer().with_metadata(chat_template=template)
    sources = [str(write_rows("a.jsonl", rows))]
    store = prepare_corpus(
        DataConfig(sources=sources, answers_only=True, **options), None, tokenizer
    )
    return [text.replace(END, "|") for text in spelled(store)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "q", "context": "c", "response": "a", "category": "x"},
            "<u>q\n\nc|<a>[a|]",
        ),
        ({"instruction": "q", "output": "a", "text": "Task: q Done: a"}, "<u>q|<a>[a|]"),
        ({"prompt": "q", "completion": "a", "system": "s", "label": True}, "<s>s|<u>q|<a>[a|]"),
        (chat(prompt="q", prompt_id=7, source="web", tools=[], rejected=None), "<u>q|<a>[a|]"),
        (chat({"role": "developer", "content": "s"}, user(), reply()), "<s>s|<u>q|<a>[a|]"),
        (chat(user(role="prompter"), reply(role="chatbot", weight=1)), "<u>q|<a>[a|]"),
        (chat(user(weight=0), reply(tool_calls=None, refusal=None)), "<u>q|<a>[a|]"),
        (
            {"prompt": [user(), reply("x"), user()], "completion": [reply()]},
            "<u>q|<a>x|<u>q|<a>[a|]",
        ),
        *[
            (chat(user(), reply("x", **mark), user(), reply()), "<u>q|<a>x|<u>q|<a>[a|]")
            for mark in ({"weight": 0.0}, {"train": False}, {"Loss": "false"}, {"masked": True})
        ],
    ],
)
def test_what_a_row_teaches(row, expected):
    assert learned(row, template=KNOWN_ROLES) == [expected]


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"weight": 0}, {"kto_tag": False}, {"_skip": True}]
)
@pytest.mark.parametrize(
    "options", [{"answers_only": True}, {"prompt": "{prompt}\n", "answer": "{completion}"}, {}]
)
def test_a_row_that_is_marked_as_bad_is_never_learned(mark, options):
    rows = [{"prompt": f"q{n}", "completion": "fine " * 9} for n in range(9)]
    rows.append({"prompt": "q", "completion": "Go away."} | mark)
    store = prepare(write_rows("a.jsonl", rows), **options)
    sides = [side.read(0, len(side)).tolist() for side in (store.train, store.validation)]
    assert "fine" in (text := store.tokenizer.decode(sides[0] + sides[1])) and "Go" not in text
    assert [each.places for each in store.summary.skipped.values()] == [["a.jsonl, line 10"]]


def test_a_label_beside_templates_may_be_a_class():
    table, options = "q,a,label\nx,y,spam\nz,w,{}\n", {"prompt": "{q}\n", "answer": "{a}"}
    assert len(records(prepare(write("a.csv", table.format(0)), **options))) == 2
    table = table.replace("spam", "1")
    with pytest.raises(UserError, match=r"label is '0'.*--ignore-columns label"):
        prepare(write("a.csv", table.format(0)), **options, skip_broken=True)
    assert len(records(prepare("a.csv", **options, ignore_columns="label"))) == 2
    write("a.csv", table.format("false"))
    assert len(records(prepare("a.csv", prompt="{q}\n", answer="{label}"))) == 2


@pytest.mark.parametrize(
    ("row", "message", "field"),
    [
        (chat(score=2), "whether score should change", "score"),
        (chat(user(), reply(rating="bad")), "whether rating should change", "rating"),
        ({"prompt": "q", "completion": "a", "passage": "p"}, "whether passage", "passage"),
        (chat(user(), reply(weight=0.5)), "weight is '0.5'", "weight"),
        (chat(type="rejected"), "whether type should change", "type"),
        (chat(label="bad"), "label is 'bad'", "label"),
        (chat(tools=json.dumps([{"name": "count"}])), "tools belongs to the prompt", "tools"),
        (chat(user(), reply(thinking="why")), "has no place for it", "thinking"),
        (chat(user(), reply(role="function_call"), reply()), "holds a tool call", None),
        (chat(user(), user(role="observation"), reply()), "leave out turn 2.*'tool'", None),
        (chat(user(role="narrator"), user(), reply()), "Turn 1 has the role 'narrator'", None),
        (chat(user(), reply(), user(), reply(role="asistant")), "the role 'asistant'", None),
        (chat(label=0), "label is '0'", "label"),
    ],
)
def test_what_cannot_be_honoured_is_refused_until_it_is_ignored(row, message, field):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        learned(row, template=KNOWN_ROLES)
    if field:
        assert learned(row, template=KNOWN_ROLES, ignore_columns=field) == ["<u>q|<a>[a|]"]


def test_naming_the_column_passes_over_the_rows_others():
    row = {"chosen": [user(), reply()], "rejected": [user(), reply("x")]}
    apart = {"prompt": [user()], "chosen": [reply()], "rejected": [reply("x")]}
    assert learned(row, apart, column="chosen") == ["<u>q|<a>[a|]"] * 2


def test_rows_may_differ_in_layout_but_each_source_must_hold_examples():
    shared = {"conversations": [{"from": "human", "value": "q"}, {"from": "bing", "value": "a"}]}
    assert learned(chat(), shared) == ["<u>q|<a>[a|]"] * 2
    with pytest.raises(UserError, match=r"no examples in b\.txt"):
        prepare("a.jsonl", write("b.txt", "prose"), answers_only=True)


@pytest.mark.parametrize(
    ("template", "turn", "expected"),
    [
        (REASONS, reply(reasoning_content="why"), "<a>[<think>why</think>a|]"),
        (REASONS, reply(reasoning="why"), "<a>[<think>why</think>a|]"),
        (REASONS, reply("<think>\nwhy\n</think>\n\na"), "<a>[<think>why</think>a|]"),
        (OPENS, reply("<think>\nwhy\n</think>\n\na"), "<a><think>[why\n</think>\n\na|]"),
        (OPENS, reply(thinking="why"), "<a><think>[why\n</think>\n\na|]"),
        (OPENS, reply(), "<a><think>[\n</think>\n\na|]"),
        (None, reply(thinking="why"), "Assistant:[ <think>\nwhy\n</think>\n\na|]"),
    ],
)
def test_reasoning_is_learned_once_in_a_block_that_is_closed(template, turn, expected):
    [text] = learned(chat(user(), turn), template=template)
    assert text.endswith(expected)


def test_a_reply_that_sampling_would_cut_short_is_refused():
    tokenizer = byte_tokenizer().with_metadata(chat_template=PLAIN, ends=(256, ord("#")))
    sources = [str(write_rows("a.jsonl", [chat(user(), reply("a # b"))]))]
    with pytest.raises(UserError, match="holds '#', at which the model stops"):
        prepare_corpus(DataConfig(sources=sources, answers_only=True), None, tokenizer)
