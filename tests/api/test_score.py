import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm import registry
from lm.config.data import DataConfig
from lm.data.formats.prompted import Prompted
from lm.data.prepare import prepare_corpus
from lm.data.template import Template
from lm.data.token_records import ANSWER, SECOND, TokenRecord
from lm.errors import UserError
from lm.evaluation import likelihood
from lm.evaluation.prompts import Prompter
from lm.inference import scoring
from lm.inference.requests import score_request
from lm.tokenizer import base
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.bytelevel import GPT2_PATTERN
from tests import test_plugins
from tests.helpers import (
    GPT2,
    as_model,
    column,
    prepare,
    prose,
    random_run,
    train_quickly,
    uniform_engine,
    write,
    write_rows,
)

forget = test_plugins.forget  # a fixture


def test_a_uniform_model_needs_eight_bits_a_byte():
    texts = ["é" * 100, "short", "short"]
    scores = lm.score(as_model("even", uniform_engine()), write_rows("a.jsonl", texts))
    assert (scores["tokens"], scores["bytes"], scores["documents"]) == (210, 210, 3)
    assert [scores[key] for key in ("loss", "perplexity", "bits_per_byte")] == pytest.approx(
        [math.log(256), 256, 8], rel=1e-5
    )
    assert scores["intervals"]["bits_per_byte"] is None
    one = lm.score(as_model("even", uniform_engine()), "a.jsonl", limit=1)
    assert (one["tokens"], one["documents"]) == (200, 1)


def test_a_dropped_byte_earns_no_credit_and_many_stop_the_score(caplog):
    plain = byte_tokenizer()  # The byte 4 becomes special, and so no text gives it.
    lossy = replace(plain, kind="bpe", pattern=GPT2_PATTERN, special=plain.special | {4})
    model = as_model("even", uniform_engine(tokenizer=lossy))
    scores = lm.score(model, write("a.txt", "the cat sat\x04 on the mat"))
    assert (scores["bytes"], scores["bits_per_byte"]) == (22, pytest.approx(8, rel=1e-5))
    assert "no token for 1 of the text's 23 bytes" in caplog.text and "a.txt" in caplog.text
    with pytest.raises(UserError, match=r"over 10%.*b\.jsonl"):
        lm.score(model, write_rows("b.jsonl", ["the cat\x04 sat\x04\x04 on the mat"]))
    assert Prompter(lossy, 64).document("a\x04", None).lost_bytes == 1


@given(length=st.integers(1, 60), context=st.integers(2, 9), longest=st.integers(3, 20))
def test_a_streamed_document_has_the_windows_of_a_whole_one(length, context, longest):
    text, tokenizer = prose(40)[:length], byte_tokenizer()
    whole = scoring.windows(0, score_request(tokenizer, "", text), context)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "LONGEST_CHUNK", longest)
        found = list(likelihood.document_windows(text, tokenizer, context))
    requests = [window.request for window in found]
    assert [(r.tokens[:-1], r.tokens[-r.scored :]) for r in requests] == [
        (window.inputs, window.targets) for window in whole
    ]
    assert sum(window.bytes for window in found) == length


def test_a_store_of_any_tokenizer_scores_as_its_text(trained_run):
    path = write("a.csv", "q,a\n" + "".join(f"café {n},the cat sat\n" for n in range(9)))
    prepare(path, out="store", template="{q}: {a}", tokenizer="bpe:262")
    both = lm.score(trained_run, [path, "store"], template="{q}: {a}")
    text, stored = both["sources"]
    assert text | {"name": "store"} == stored and both["tokens"] == 2 * text["tokens"] == 2 * 9 * 20


def test_a_run_scores_its_validation_set_wherever_its_tokens_are(trained_run):
    shutil.copytree(trained_run, "run")
    assert lm.score("run")["loss"] == pytest.approx(column("run", "val_loss")[-1], abs=1e-4)
    record = json.loads((trained_run / "config.json").read_text())
    record["corpus"]["store"] = "gone"
    write("run/config.json", json.dumps(record))
    assert lm.score("run")["loss"] == pytest.approx(column("run", "val_loss")[-1], abs=1e-4)
    record["data"]["sources"] = [str(write("other.txt", prose(50)))]
    write("run/config.json", json.dumps(record))
    with pytest.raises(UserError, match=r"are gone.*other\.txt has changed"):
        lm.score("run")


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (None, {}, "no validation set"),
        (None, {"column": "text"}, "need a SOURCE"),
        ("empty.txt", {}, "no text in empty.txt"),
        ("missing.txt", {}, "No file"),
        ("empty.txt", {"limit": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_scored(sources, options, message):
    write("empty.txt", " \n")
    with pytest.raises(UserError, match=message):
        lm.score(as_model("even", uniform_engine()), sources, **options)


def test_a_score_is_not_of_the_short_examples_alone():
    table = write("a.csv", f"q,a\nshort,yes\n{'long ' * 99},no\n")
    with pytest.raises(lm.UserError, match=r"1 of 2 examples are longer.*--skip-broken"):
        lm.score(as_model("even", uniform_engine()), table, prompt="{q} ", answer="{a}")


def test_validation_examples_that_do_not_fit_are_counted(caplog):
    rows = [{"q": f"what is {n}", "a": "yes"} for n in range(5)]
    held_out = [{"q": "short", "a": "no"}, {"q": "long " * 99, "a": "no"}]
    data = DataConfig(
        sources=[str(write_rows("a.jsonl", rows))],
        val=[str(write_rows("b.jsonl", held_out))],
        prompt="{q}?",
        answer="{a}",
        tokenizer="bytes",
    )
    prepare_corpus(data, Path("store"))
    assert lm.score(as_model("even", uniform_engine()), "store")["examples"] == 1
    assert "1 of the 2 validation examples of b.jsonl have more than" in caplog.text


def test_an_answer_is_not_ignored_for_a_run_that_was_tuned_on_conversations():
    random_run("chatty", GPT2, byte_tokenizer(), template=Template())
    table = write_rows("a.jsonl", [{"prompt": "Open?", "completion": "Yes", "other": "No"}])
    with pytest.raises(UserError, match="no prompt to go with --answer"):
        lm.score("chatty", table, answer="{other}")


@pytest.mark.slow
def test_a_plugins_loss_is_not_passed_off_as_what_was_scored(forget, trained_run):
    doubled = test_plugins.SCALED.replace("total, logged)", "total, 2 * logged)")
    registry.load_plugin(str(write("scaled.py", doubled)))
    run = train_quickly(train__objective="scaled")
    forget()
    scores = lm.score(run.path)
    assert 2 * scores["loss"] == pytest.approx(run.val_loss, abs=1e-3)
    assert scores["protocol"]["scoring"].endswith("need not be that of the run's objective, scaled")
    assert "objective" not in lm.score(trained_run)["protocol"]["scoring"]


class Ranked(Prompted):
    """Each record has the prompt, the worse answer, and then the better one."""

    name = "ranked"
    answer_columns = ("better", "worse")

    def encode(self, example, tokenizer):
        better, worse = super().encode(example, tokenizer)
        is_answer = better.marks == ANSWER
        marks = np.where(worse.marks == ANSWER, SECOND, worse.marks).astype(np.uint8)
        tokens = np.append(worse.tokens, better.tokens[is_answer])
        return [TokenRecord(tokens, np.append(marks, better.marks[is_answer]))]


def test_a_second_answer_is_neither_scored_nor_read():
    rows = [{"q": f"what is {n}", "better": "yes", "worse": "no, never"} for n in range(40)]
    data = DataConfig(sources=[str(write_rows("a.jsonl", rows))], prompt="{q}?", tokenizer="bytes")
    prepare_corpus(Ranked(data), Path("store"))
    model = as_model("even", uniform_engine())
    scores = lm.score(model, "store", generate=True, max_tokens=1)
    assert scores["tokens"] == 4 * scores["examples"]  # "yes" and the end token
    assert all(each["prompt"].endswith("?") for each in scores["generations"])
    assert "not the second answer" in scores["protocol"]["scoring"]


@pytest.mark.slow
def test_a_run_as_the_source_stands_for_its_validation_set(classifier, trained_run):
    for run in (classifier, trained_run):
        assert lm.score(run, run)["loss"] == pytest.approx(lm.score(run)["loss"])
        with pytest.raises(UserError, match="no reading options"):
            lm.score(run, run, column="text")
    with pytest.raises(UserError, match="holds no labels"):
        lm.score(classifier, trained_run)
