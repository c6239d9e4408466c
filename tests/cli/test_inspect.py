import json

import pytest

from tests.helpers import prose, write, write_rows


def shown(lm, *arguments):
    status, out, err = lm("inspect", *arguments, "--json")
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def test_sources_and_their_store_show_the_same_documents(lm):
    texts, held = [f"é {prose(20, n)}" for n in range(30)], ["one", "two"]
    options = write_rows("a.jsonl", texts), "--val", write_rows("v.jsonl", held)
    rows = shown(lm, *options, "--limit", "all")
    assert rows == [
        {"source": source, "split": split, "text": text, "scored": [text]}
        for source, split, each in (("a.jsonl", "train", texts), ("v.jsonl", "validation", held))
        for text in each
    ]
    assert lm("prepare", *options, "--out", "store")[0] == 0
    assert shown(lm, "store", "--limit", "all") == rows
    assert shown(lm, "store") == rows[:8] + rows[30:]
    assert shown(lm, "store", "--split", "train", "--limit", 3) == rows[:3]


def test_only_a_conversations_replies_are_marked(lm):
    def chat(n):
        turns = zip(["user", "assistant"] * 2, [f"Q{n}", "Yes", "Why?", f"A{n}"], strict=True)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    options = write_rows("a.jsonl", map(chat, range(9))), "--answers-only", "--tokenizer", "bytes"
    [row], end = shown(lm, *options, "--limit", 1), "<|endoftext|>"
    assert row["text"] == f"User: Q0\n\nAssistant: Yes{end}User: Why?\n\nAssistant: A0{end}"
    assert row["scored"] == [f" Yes{end}", f" A0{end}"]
    assert f"Assistant:⟦ Yes{end}⟧User: Why?" in lm("inspect", *options)[1]


def test_runs_show_what_they_were_trained_on(lm, trained_run, classifier):
    parts = [row["text"] for row in shown(lm, trained_run)]
    assert "".join(parts) == trained_run.with_name("corpus.txt").read_text() and len(parts) == 2
    assert shown(lm, trained_run / "checkpoints/40") == shown(lm, trained_run)
    for row in shown(lm, classifier):
        assert row["scored"] == ["großartig" if "yum" in row["text"] else "bad, sadly"]


def test_a_terminal_gets_text_that_is_short_and_harmless(lm):
    path = write_rows("a.jsonl", ["\x1b[2J" + prose(2000)])
    out = lm("inspect", path, "--tokenizer", "bytes")[1]
    assert "\x1b" not in out and "more characters" in out and len(out) < 2500
    assert "more characters" not in lm("inspect", path, "--tokenizer", "bytes", "--limit", "all")[1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "Name a SOURCE"),
        (["a.txt", "--limit", "few"], "a number or all"),
        (["a.txt", "--limit", "0"], "at least 1"),
        (["a.txt", "--label", "mood"], "needs --column"),
        (["RUN", "--column", "text"], "takes no other source or reading option"),
    ],
)
def test_mistakes(lm, trained_run, arguments, message):
    write("a.txt", "text")
    status, _, err = lm("inspect", *(trained_run if a == "RUN" else a for a in arguments))
    assert status == 2 and message in err


def test_the_version(lm):
    status, out, _ = lm("--version")
    assert status == 0 and out.startswith("lm 0.")
