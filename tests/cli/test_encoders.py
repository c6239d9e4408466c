"""`lm fill`, `lm classify`, and what each command says to a model that it does not suit."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import lm as api
from lm.cli.standard_input import refusing_unread
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import BERT, ROOT, XLNET, random_run, reviews, write, write_rows


@pytest.fixture
def bert(classifier):
    return classifier.with_name("base")


@pytest.fixture
def pipe(monkeypatch):
    """The end that writes to standard input."""
    reading, writing = os.pipe()
    with open(reading) as stream, open(writing):
        monkeypatch.setattr(sys, "stdin", stream)
        yield writing


@pytest.mark.parametrize("model", [BERT, XLNET], ids=["bert", "xlnet"])
@pytest.mark.slow
def test_fill_gives_a_line_for_each_mask_and_an_export_agrees(lm, model):
    random_run("run", model, byte_tokenizer())
    assert lm("export", "run", "out")[0] == 0
    ours, theirs = (
        list(
            map(
                json.loads,
                lm("fill", name, "a [MASK] c[MASK]", "--top-k", 999, "--json")[1].splitlines(),
            )
        )
        for name in ("run", "out")
    )
    assert len(ours) == 2 and ours[0] != ours[1]
    for blank, copy in zip(ours, theirs, strict=True):
        shares = [each["probability"] for each in blank["candidates"]]
        assert sum(shares) == pytest.approx(1, abs=1e-5) and shares == sorted(shares)[::-1]
        assert shares == pytest.approx(
            [each["probability"] for each in copy["candidates"]], abs=1e-6
        )


@pytest.mark.parametrize("model", [BERT, XLNET], ids=["bert", "xlnet"])
def test_attention_looks_both_ways_and_its_surprise_is_fills(lm, model):
    random_run("run", model, byte_tokenizer())
    maps = api.attention("run", "abc [MASK]", out="maps.html")
    assert not maps.causal and maps.weights[0, :, 0, 2].min() > 0 and "[MASK]" in maps.tokens
    np.testing.assert_allclose(maps.weights.sum(axis=-1), 1, atol=1e-5)
    candidates = api.fill("run", "a[MASK]c [MASK]", top_k=257)[0]["candidates"]
    expected = next(each["probability"] for each in candidates if each["token"] == "b")
    assert maps.surprise[maps.tokens.index("b")] == pytest.approx(-np.log2(expected), abs=1e-4)


def test_a_classifiers_attention_has_no_predictions(lm, classifier):
    assert lm("attention", classifier, "a yum", "--out", "maps.png")[0] == 0
    assert not any(api.attention(classifier, "a yum").predictions)


def test_classify_keeps_the_order_and_the_blank_lines_of_a_file(lm, classifier):
    status, out, _ = lm("classify", classifier, "--prompts", write("a.txt", "a yum\n\nzzz b\n"))
    assert [line.split("\t")[0] for line in out.splitlines()] == ["großartig", "", "bad, sadly"]
    for table, option in (
        ("id,review\n1,a yum\n", []),
        ("id,Body\n1,a yum\n", ["--column", "body"]),
    ):
        status, out, _ = lm(
            "classify", classifier, "--prompts", write("a.csv", table), "--json", *option
        )
        assert (status, json.loads(out)["label"]) == (0, "großartig")
    assert json.loads(lm("classify", classifier, "a yum", "--json")[1]) == json.loads(out)


@pytest.mark.parametrize(
    "command",
    [
        "sample GPT the",
        "sample GPT --prompts a.txt",
        "classify MOODS a",
        "fill BERT [MASK]",
        "attention BERT a --out a.png",
        "score MOODS",
    ],
)
def test_text_that_is_piped_in_and_not_used_is_refused(
    lm, bert, classifier, trained_run, command, pipe
):
    os.write(pipe, b"a yum\n")
    models = {"BERT": bert, "MOODS": classifier, "GPT": trained_run}
    status, out, error = lm(*(models.get(word, word) for word in command.split()))
    assert (status, out) == (2, "") and "Text is piped in" in error
    assert sys.stdin.readline() == "a yum\n"


def test_an_idle_pipe_is_left_alone_until_text_comes(pipe):
    with refusing_unread("a TEXT", ""):
        pass
    with pytest.raises(api.UserError, match="piped in"), refusing_unread("a TEXT", ""):
        os.write(pipe, b"late")


@pytest.mark.slow
def test_a_loop_keeps_its_lines():
    program = "from lm.cli.standard_input import *\nwith refusing_unread('', ''): print('ran')"
    loop = 'while read -r line; do "$0" -c "$1"; done'
    script = f'cat a | {loop}; {loop} < a; cat a | sh -c \'{loop}\' "$0" "$1"; cat a | "$0" -c "$1"'
    write("a", "one\ntwo\n")
    command, env = ["sh", "-c", script, sys.executable, program], {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.stdout.split() == ["ran"] * 6 and done.stderr.count("UserError: Text is") == 1


def test_score_shows_the_commonest_label_beside_each_score(lm, classifier):
    rows = [{"a": row["review"] + " h", "b": row["mood"]} for row in reviews(20, seed=3)]
    status, out, _ = lm(
        "score", classifier, write_rows("a.jsonl", rows), "--column", "a", "--label", "b"
    )
    assert status == 0 and out.count("95% interval") == out.count("always answering") == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample BERT hello", "Use `lm fill"),
        ("zeroshot BERT --demo", "Use `lm fill"),
        ("score BERT", "which a perplexity needs. Use `lm fill"),
        ("classify BERT hello", "lm train classify --init"),
        ("classify GPT hello", "lm train classify --init"),
        ("score GPT a.csv --column a --label b", "lm train classify --init"),
        ("fill GPT [MASK]", "Use `lm sample`"),
        ("fill MOODS [MASK]", "Use `lm classify`"),
        ("sample MOODS hello", "Use `lm classify`"),
        ("score MOODS --generate", "Use `lm classify`"),
        ("train --init MOODS --data a.csv", "only `lm train classify`"),
        (
            "train classify --init BERT --data a.csv --column a",
            "as --label, for the labels",
        ),
        (
            "train classify --init BERT --data a.csv --column a --column b --label c",
            "--second-column",
        ),
        ("export BERT a.gguf", "only for models that continue text"),
        ("fill BERT hello", "has no [MASK]"),
        (f"fill BERT [MASK]{'a' * 40}", "has 43 tokens, and base reads 32"),
        ("fill BERT [MASK] --top-k 0", "at least 1"),
        ("classify MOODS a --second b", "not on pairs"),
        ("classify MOODS a --prompts a.csv", "not both"),
        ("classify MOODS --prompts a.csv", "no column review"),
    ],
)
def test_a_refusal_names_the_way_on(lm, bert, classifier, trained_run, command, message):
    write("a.csv", "a,b\nhello,x\n")
    models = {"BERT": bert, "MOODS": classifier, "GPT": trained_run}
    status, out, error = lm(*(models.get(word, word) for word in command.split()))
    assert (status, out) == (2, "") and message in error


def test_a_loaded_bert_refuses_to_write(bert):
    model = api.load(bert)
    for call in (model.generate, model.stream, lambda: model.score([("a", "b")])):
        with pytest.raises(api.UserError, match="lm fill"):
            call()
