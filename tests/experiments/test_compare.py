"""`lm compare`, on runs whose losses are made up."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.experiments.histories import by_seed, read_histories
from lm.reports.curves import draw_curves
from lm.runs.folder import RunFolder
from lm.runs.outcome import RunOutcome, SourceLosses
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import GPT2, write_rows


def ended(name, losses, *, text=range(128), tokens=100, flops=1e9, tokenizer=None, **changes):
    """A run of two steps. It has a loss for each source, whose blocks have 400 bytes each."""
    settings = {"train.steps": 2} | {k.replace("__", "."): v for k, v in changes.items()}
    config, run = Config(model=GPT2).changed(settings), RunFolder(Path("runs", name))
    run.create(config, byte_tokenizer(), {"fingerprint": f"{text[0]}-{tokens}"})
    if tokenizer:
        run._write(config, run.record().model_copy(update={"tokenizer": tokenizer}))
    losses = np.atleast_1d(losses).tolist()
    last = {"val_loss": losses[0], "val_bits_per_byte": losses[0] * tokens / 400 / math.log(2)}
    write_rows(run.metrics, [{"step": 1, "loss": 6}, {"step": 2, "loss": 5} | last])
    sources = [
        SourceLosses(weight=weight, tokens=16 * tokens, blocks=[(loss * tokens, tokens, 400)] * 16)
        for loss, weight in zip(losses, config.data.weights or [1], strict=True)
    ]
    run.mark_ended(RunOutcome(step=2, flops=flops, sources=sources, sketch=list(text)))
    return run


def seeds_of(name, losses, **options):
    return [ended(f"{name}{n}", loss, train__seed=n, **options) for n, loss in enumerate(losses)]


def test_a_gap_far_smaller_than_the_spread_is_resolved(run_here):
    seeds_of("off", [5.05, 4.92, 5.18])
    seeds_of("on", [5.0, 4.86, 5.14], model__qk_norm=True)
    status, out, _ = run_here("compare", "runs", "--json")
    best, other = json.loads(out)["groups"]
    assert not status and json.loads(out) == lm.compare("runs") and json.loads(out)["resolved"]
    assert (best["settings"], best["runs"]) == ({"model.qk_norm": True}, ["on0", "on1", "on2"])
    assert best["val_loss"] == pytest.approx(5) and "difference" not in best
    assert other["difference"] == pytest.approx(0.05)
    assert other["interval"] == pytest.approx([0.02516, 0.07484], abs=1e-5)  # 4.303 x 0.01 / √3
    assert "Verdict: model.qk_norm=true has the lowest loss" in run_here("compare", "runs")[1]


@pytest.mark.parametrize(
    ("losses", "advice"),
    [([5.1, 4.95, 5.0], "comes from the seeds"), ([5, 5, 5], "very same"), ([9], "One seed")],
)
def test_what_is_not_resolved_is_called_so(losses, advice):
    seeds_of("a", [5, 5, 5])
    seeds_of("b", losses, model__dropout=0.1)
    found = lm.compare("runs")
    assert not found["resolved"] and re.match(f"Not resolved: .*{advice}", found["verdict"])


def test_a_lucky_survivor_and_an_unfinished_run_are_not_ranked():
    seeds_of("calm", [5, 5.1])
    ended("calm2", 1, train__seed=2).metrics.write_text('{"step": 1, "val_loss": 1}\n')
    _, lost = seeds_of("wild", [3, 3], model__dropout=0.1)
    lost.mark_ended(RunOutcome(step=2, diverged="the loss is 40"))
    found = lm.compare("runs")
    assert [group["runs"] for group in found["groups"]] == [["calm0", "calm1"]]
    left_out = [(each["runs"], each["diverged"]) for each in found["left_out"]]
    assert left_out == [(["calm2"], False), (["wild0", "wild1"], True)]


def test_a_seed_that_one_group_lacks_does_not_turn_the_ranking_round():
    seeds_of("off", [5.05, 4.92, 5.18])
    seeds_of("on", [5.0, 4.869, 5.131, 5.25], model__qk_norm=True)
    found = lm.compare("runs")
    assert found["resolved"] and found["groups"][0]["runs"] == ["on0", "on1", "on2"]
    assert found["left_out"][0]["runs"] == ["on3"]


def test_a_run_that_has_had_only_its_short_validation_has_not_finished():
    whole, short = ended("whole", 5), ended("short", 4, model__dropout=0.1)
    for run, tokens in ((whole, 1600), (short, 100)):
        write_rows(run.metrics, [{"step": 2, "val_loss": 4, "val_tokens": tokens}])
    (short.path / "outcome.json").unlink()
    assert [group["runs"] for group in lm.compare("runs")["groups"]] == [["whole"]]


def test_runs_that_dropped_different_examples_are_refused():
    ended("long", 5)
    run = ended("short", 4, train__sequence_length=8)
    fewer = run.outcome().sources[0].model_copy(update={"tokens": 1500})
    run.mark_ended(run.outcome().model_copy(update={"sources": [fewer]}))
    with pytest.raises(lm.UserError, match="too long"):
        lm.compare("runs")


def test_other_tokenizers_are_compared_in_bits_a_byte():
    seeds_of("short", [2, 2], tokens=400, tokenizer="x", data__tokenizer="bytes")
    seeds_of("long", [6, 6])
    found = lm.compare("runs")
    assert [group["val_loss"] for group in found["groups"]] == pytest.approx([6, 2])
    assert found["groups"][1]["difference"] == pytest.approx((2 - 1.5) / math.log(2))
    assert found["metric"] == "val_bits_per_byte"


def test_a_mixture_does_not_win_by_weighing_the_easy_source():
    ended("easy", [1.0, 9.0], data__weights="9,1")
    ended("even", [1.0, 5.0], data__weights="1,1")
    groups = lm.compare("runs")["groups"]
    assert [(group["runs"], group["val_loss"]) for group in groups] == [
        (["even"], 3),
        (["easy"], 5),
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": range(60, 188)}, "different text.*--val"),
        ({"train__objective": "masked"}, "differ in train.objective"),
    ],
)
def test_losses_that_measure_different_things_are_refused(changes, message):
    ended("a", 5), ended("b", 4, **changes)
    with pytest.raises(lm.UserError, match=message):
        lm.compare("runs")


def test_seeds_stay_together_however_they_were_run_unless_that_is_the_question():
    ended("a", 5), ended("b", 5.1, train__seed=1, train__remat=True, checkpoint__every=7)
    assert [group["runs"] for group in lm.compare("runs")["groups"]] == [["a", "b"]]
    for remat in (False, True):
        seeds_of(f"remat/{remat}", [5, 5.1], train__remat=remat)
    settings = [group["settings"] for group in lm.compare("runs/remat")["groups"]]
    assert settings == [{"train.remat": False}, {"train.remat": True}]


def test_another_way_to_the_same_tokens_is_no_difference():
    ended("old", 5, data__extract=False), ended("new", 5.1, train__seed=1)
    assert [group["runs"] for group in lm.compare("runs")["groups"]] == [["new", "old"]]


@pytest.mark.slow
def test_a_run_that_diverged_does_not_flatten_the_others_curves():
    ended("calm", 5)
    wild = ended("bad", 5, model__dropout=0.1)
    write_rows(wild.metrics, [{"step": 1, "loss": 6}, {"step": 2, "loss": 1e12}])
    wild.mark_ended(RunOutcome(step=2, diverged="the loss is 1e12"))
    assert draw_curves(by_seed(read_histories("runs")), "steps").axes[0].get_ylim()[1] < 7


def test_a_run_that_kept_only_its_mean_is_ranked_with_no_interval():
    for run in seeds_of("old", [5, 5.1]):
        (run.path / "outcome.json").unlink()
    seeds_of("new", [4, 4.1], model__dropout=0.1)
    found = lm.compare("runs")
    assert found["groups"][1]["difference"] == pytest.approx(1)
    assert found["groups"][1]["interval"] is None and "Repeat its `lm train`" in found["verdict"]


@pytest.mark.slow
def test_the_page_has_the_verdict_the_multiplier_and_too_many_settings():
    for norm, multiplier in (("layer", 2), ("rms", 1)):
        for n in range(11):
            loss, flops = 3 + 9 * (2**n / multiplier) ** -0.3, 1e9 * 2**n
            changes = {"model__norm": norm, "model__width": 16 * (n + 1)}
            changes |= {"train__sample_prompt": "<script>", "flops": flops}
            seeds_of(f"{norm}-{n}-", [loss, loss + 0.01], **changes)
    page = lm.report("runs").read_text("utf-8")
    assert "model.norm=layer needs 2.00 times the FLOPs of model.norm=rms" in page
    assert 'id="ranking"' in page and page.count('class="natural"') == 3 and "<script>" not in page
