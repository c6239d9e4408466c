"""The figure, from results that are made up: drawing needs no model."""

from itertools import combinations

import numpy as np
import pytest

from lm import upgrades
from lm.evaluation.series import comparisons
from lm.evaluation.tasks import BUILT_IN
from lm.reports import glossary
from lm.reports.figure import draw_figure
from lm.reports.page import render_page
from lm.reports.panel import PARAMETERS
from lm.reports.table import format_table

SIZES = {
    "distilgpt2": 81_912_576,
    "gpt2": 124_439_808,
    "SmolLM2-135M": 134_515_008,
    "gpt2-medium": 354_823_168,
}


def scores(metric, value):
    interval = None if value is None else [0.9 * value, 1.5 * value]
    return {"examples": 9, "metrics": {metric: value}, "intervals": {metric: interval}}


def result(model, task, metric, value, baselines=()):
    run, _, step = model.partition("@")
    return {
        "model": model,
        "parameters": SIZES.get(model, 10**6),
        **({"checkpoint": {"run": run, "step": int(step)}} if step else {}),
        "task": task,
        **scores(metric, value),
        "baselines": {name: scores(metric, level) for name, level in dict(baselines).items()},
        "protocol": {"shots": 0, "demo": False},
    }


def not_run(model, task):
    return result(model, task, "", 0) | {"metrics": {}, "not_run": "It lacks a character."}


def lines(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_a_panel_for_each_task_that_ran_and_no_other():
    results = [
        result("m", "piqa", "acc", 60, {"chance": 50}),
        not_run("m", "coqa"),
        result("m", "mine", "word_perplexity", 40),
        result("m", "lambada", "perplexity", None),
    ]
    piqa, mine, lambada = draw_figure(results).axes
    assert "PIQA" in piqa.get_title() and piqa.get_ylabel() == "Accuracy (higher is better)"
    assert [[1e6, 60]] in lines(piqa) and [[1e6, 54], [1e6, 90]] in lines(piqa)
    assert [(t.get_text(), t.xy[1]) for t in piqa.texts] == [("chance", 50)]
    assert piqa.get_ylim()[1] > 90 and mine.get_ylim()[1] > 60
    assert mine.get_title().startswith("mine") and "lower is better" in mine.get_ylabel()
    assert "1 score too large to draw" in lambada.get_title()
    assert not draw_figure([not_run("m", "coqa")]).axes


@pytest.mark.parametrize("narrow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_four_models_beside_the_paper_and_no_label_covers_anything(narrow):
    close = {"lead-3": 21.6, "random-3": 21, "no hint": 8}
    tasks = [("wmt14_fr_en", "bleu", {"copy the source": 2.67}), ("cnn_dailymail", "rouge1", close)]
    results = [result(m, t, k, 2 + n, b) for n, m in enumerate(SIZES) for t, k, b in tasks]
    figure = draw_figure(results, narrow=narrow)
    assert PARAMETERS[:2] == (SIZES["gpt2"], SIZES["gpt2-medium"])
    boxes = [figure.legends[0].get_window_extent()]
    for axes, paper in zip(figure.axes, (2.5, 20.8), strict=True):
        assert [[SIZES["gpt2-medium"], paper]] in lines(axes)
        points = [axes.transData.transform(xy[0]) for xy in lines(axes) if len(xy) == 1]
        labels = [text.get_window_extent() for text in axes.texts]
        assert not [box for box in labels if box.padded(4).count_contains(points)]
        around = (axes.title, axes.xaxis.label, axes.yaxis.label)
        boxes += [*labels, *(text.get_window_extent() for text in around)]
    assert len(boxes) == 10 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figure.bbox.padded(1).count_contains(box.corners()) == 4 for box in boxes)


def test_runs_are_lines_in_order_of_step_and_other_models_are_levels():
    names = ["a@10", "a@15", "a@20", "a@5", "gpt2", "b@10", "b@5", "c@7"]
    values = [1e4, 1e3, 100, 1e6, 30, 2e4, 3e4, 5e3]
    results = [
        result(n, "wikitext2", "word_perplexity", v) for n, v in zip(names, values, strict=True)
    ]
    figure = draw_figure(results)
    [axes] = figure.axes
    assert lines(axes)[:4] == [
        [[5, 1e6], [10, 1e4], [15, 1e3], [20, 100]],
        [[0, 30], [1, 30]],
        [[5, 3e4], [10, 2e4]],
        [[7, 5e3]],
    ]
    assert (axes.get_xlabel(), axes.get_yscale()) == ("training step", "log")
    assert axes.get_ylim()[0] < 27 and axes.get_ylim()[1] > 1.5e6
    assert {"100", "10k", "1M"} <= {tick.get_text() for tick in axes.get_yticklabels()}
    legend = [text.get_text() for text in figure.legends[0].texts]
    assert legend == ["a, by step", "gpt2", "b, by step", "c, by step", "95% interval"]
    assert comparisons(results) == {
        "a@5": [],
        "a@10": ["a@5"],
        "a@15": ["a@10"],
        "a@20": ["a@15", "a@5"],
        "gpt2": ["a@20"],
        "b@5": [],
        "b@10": ["b@5", "a@20", "gpt2"],
        "c@7": ["a@20", "gpt2", "b@10"],
    }


def test_checkpoints_that_an_earlier_release_named_by_step_are_a_curve_too():
    results = [result(str(step), "piqa", "acc", step) for step in (10, 5)]
    for each in results:
        each["protocol"]["model_source"] = f"runs/a/checkpoints/{each['model']}"
    results = list(map(upgrades.result, results))
    assert lines(draw_figure(results).axes[0]) == [[[5, 5], [10, 10]]]
    assert [line.split()[0] for line in format_table(results).splitlines()[2:]] == ["5", "10"]


def test_models_of_one_size_do_not_hide_each_other():
    [axes] = draw_figure([result(name, "piqa", "acc", 60) for name in ("a@5", "b")]).axes
    points = [line for line in axes.lines if len(line.get_xydata()) == 1]
    first, second = (line.get_transform().transform(line.get_xydata()) for line in points)
    assert axes.get_xscale() == "log" and np.abs(first - second).max() > 8


@pytest.mark.parametrize(
    ("metric", "gap", "verdict"),
    [("acc", [1, 3], "better"), ("perplexity", [1, 3], "worse"), ("acc", [-1, 3], "unclear")],
)
def test_a_verdict_follows_the_metrics_direction(metric, gap, verdict):
    versus = {"versus": {"a": scores(metric, 2) | {"intervals": {metric: gap}}}}
    results = [result("a", "lambada", metric, 5), result("b", "lambada", metric, 7) | versus]
    page = render_page(results, lambda _: [], b"", b"")
    assert f">{verdict}</td>" in page and "GPT-2 paper" not in page


def test_every_built_in_task_is_explained():
    words = [glossary.task_words({"task": name, "metrics": {}}) for name in BUILT_IN]
    assert all(all(each) for each in words)
    assert len({each.heading for each in words}) == len(BUILT_IN)
