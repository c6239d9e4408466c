import json
import math
import shutil

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.errors import UserError
from lm.inference import scoring
from lm.inference.requests import score_request
from lm.tokenizer import base
from lm.tokenizer.bpe import byte_tokenizer
from lm.zeroshot import likelihood
from tests.helpers import (
    MODERN,
    column,
    make_engine,
    prepare,
    prose,
    uniform_engine,
    write,
    write_rows,
)


def test_a_uniform_model_needs_eight_bits_a_byte():
    texts = ["é" * 100, "short", "short"]
    scores = lm.score(lm.Model("even", uniform_engine()), write_rows("a.jsonl", texts))
    assert (scores["tokens"], scores["bytes"], scores["documents"]) == (210, 210, 3)
    assert [scores[key] for key in ("loss", "perplexity", "bits_per_byte")] == pytest.approx(
        [math.log(256), 256, 8], rel=1e-5
    )
    assert scores["intervals"]["bits_per_byte"] == pytest.approx([8, 8], rel=1e-4)


def test_the_interval_over_documents_of_one_length_is_students():
    model, texts = lm.Model("m", make_engine(MODERN)), [prose(30, n)[:40] for n in range(30)]
    losses = [-score.logprob / 40 for score in model.score([("", text) for text in texts])]
    scores = lm.score(model, write_rows("a.jsonl", texts))
    expected = scipy.stats.ttest_1samp(losses, 0).confidence_interval()
    assert (
        scores["loss"] == pytest.approx(np.mean(losses)) and scores["interval_over"] == "documents"
    )
    assert scores["intervals"]["loss"] == pytest.approx(list(expected), rel=1e-5)
    one = lm.score(model, "a.jsonl", limit=1)
    assert one["loss"] == pytest.approx(losses[0]) and one["intervals"]["loss"] is None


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
        lm.score(lm.Model("even", uniform_engine()), sources, **options)


@pytest.mark.parametrize(
    ("lengths", "means", "weights"),
    [
        ([[100] + [1] * 40], [3], ()),
        ([[1] * 60, [1] * 40], [1.5, 4.5], (3, 1)),
        ([[1] * 3], [3], ()),
    ],
    ids=["one long text among rows", "unlike sources", "three documents"],
)
def test_intervals_cover_the_truth_nineteen_times_in_twenty(lengths, means, weights):
    random, truth, hits = np.random.default_rng(0), np.average(means, weights=weights or None), 0
    for _ in range(300):
        sources = [likelihood.Likelihood() for _ in means]
        for source, documents, mean in zip(sources, lengths, means, strict=True):
            for count in documents:
                units = 100 * np.column_stack(
                    [random.normal(mean, 0.3, count), *np.ones((2, count))]
                )
                source.documents.add(units.sum(axis=0))
                for unit in units:
                    source.windows.add(unit)
        low, high = likelihood.summarise(sources, weights)["intervals"]["loss"]
        hits += low < truth < high
    assert 0.91 < hits / 300 < 0.99
