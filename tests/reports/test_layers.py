"""The report on `log.layers`, from logs in which the trouble is planted."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import lm
from lm.reports.layers import NOT_FINITE, draw_layers
from lm.reports.rendering import figure_files
from lm.reports.spikes import rises_of, troubles_in
from lm.runs.layer_log import FIGURES, LayerHistory, layer_row, read_layer_history
from tests.helpers import write_rows

ACTIVATION, GRADIENT, UPDATE = range(3)


def calm(steps, layers=6):
    """Sizes that differ much among the layers, drift, and are noisy."""
    steps, random = np.array(steps), np.random.default_rng(0)
    noise = np.exp(0.2 * random.standard_normal((len(steps), 3, layers), np.float32))
    sizes = noise * np.geomspace(0.01, 10, layers) * np.sqrt(steps)[:, None, None]
    names = [f"layer{n}" for n in range(layers)]
    return LayerHistory(names, steps, np.ones(len(steps)), sizes.astype("f4"))


def said(history):
    return [trouble.text for trouble in troubles_in(history, rises_of(history))]


def test_a_rise_is_against_the_median_of_the_steps_before():
    history = calm(range(1, 41))
    rises = rises_of(history)
    for row in range(1, 40):
        usual = np.median(history.sizes[max(0, row - 15) : row], axis=0)
        np.testing.assert_allclose(rises[row], history.sizes[row] / usual, rtol=1e-6)


def test_noise_drift_early_growth_frozen_layers_and_gaps_are_no_spikes():
    history = calm([*range(1, 500), *range(900, 1000), 2000])
    history.sizes[:, :, 1] *= np.minimum(history.steps / 100, 1)[:, None] ** 3
    history.sizes[:, 1:, 2] = 0
    history.sizes[history.steps >= 900] *= 20
    assert said(history) == []
    assert said(calm([7])) == []


def test_a_spike_is_named_by_where_it_began_and_where_it_peaked():
    history = calm(range(101, 301))
    history.sizes[:] = np.geomspace(0.01, 10, 6)
    history.sizes[2, UPDATE, 4] *= 6  # just after a replay began
    history.sizes[99, GRADIENT, 1] *= 8
    history.sizes[100:103, GRADIENT] *= 20
    history.sizes[101, ACTIVATION, 3] *= 1234
    history.loss[105] = 4
    assert said(history) == [
        "At step 103, the update of layer4 rose to 6 times its usual size, and no other layer's "
        "stood out. The loss had been about 1.00, and its highest was 1.00.",
        "At step 200, the gradient of layer1 rose to 8 times its usual size, and no other layer's "
        "stood out. The spike peaked at step 202, with the activation of layer3 at 1,200 times. "
        "The loss had been about 1.00, and its highest was 4.00.",
    ]


def test_the_spike_that_cost_the_loss_is_named_beside_the_highest():
    history = calm(range(101, 601))
    history.sizes[49, GRADIENT, :3] *= 12
    history.loss[51:] = 3
    for n in range(1, 9):
        history.sizes[49 + 50 * n, GRADIENT, 0] *= 10 ** (n + 1)
    found = troubles_in(history, rises_of(history))
    assert [trouble.step for trouble in found] == [150, 400, 450, 500, 550]
    assert "that of 2 other layers" in found[0].text


def test_what_is_not_finite_is_traced_forwards_and_then_backwards():
    history = calm(range(1, 101))
    history.sizes[[9, 49, 50], ACTIVATION, 2:] = np.nan
    history.sizes[[9, 49, 50, 59], GRADIENT] = np.nan
    history.loss[[9, 49, 50, 59]] = np.nan
    history.sizes[69, GRADIENT, :4] = np.nan
    history.sizes[[9, 49, 50, 59, 69], UPDATE] = 0
    assert [
        text.replace("the first value that was not finite was ", "") for text in said(history)
    ] == [
        "At step 10, the activation of layer2. So it was at 2 later steps.",
        "At step 60, the loss, which comes from the head's logits.",
        "At step 70, the gradient of layer3.",
    ]


@pytest.mark.slow
def test_one_step_of_one_layer_shows_in_a_long_run_of_48_blocks():
    history = calm(range(1, 20_001), layers=98)
    history.sizes[12_344, GRADIENT, 57] *= 100
    history.sizes[-1, ACTIVATION, 97] = np.nan
    rises = rises_of(history)
    spike, _ = troubles_in(history, rises)
    assert (spike.step, spike.figure, spike.layer) == (12_345, GRADIENT, 57)

    figure = draw_layers(history, rises, [])
    pixels = imread(io.BytesIO(figure_files(lambda: figure, "png")["png"]))[::-1, :, :3]

    def colour_at(panel, step, layer):
        axes = figure.axes[panel]
        x, y = (axes.transData - figure.transFigure).transform((step, layer))
        return pixels[int(y * len(pixels)), int(x * pixels.shape[1])]

    darkest = colormaps["OrRd"](1.0)[:3]
    np.testing.assert_allclose(colour_at(5, 12_345, 57), darkest, atol=0.02)
    assert colour_at(5, 12_345, 55).min() > 0.5 and colour_at(5, 12_145, 57).min() > 0.5
    np.testing.assert_allclose(colour_at(2, 19_950, 97), to_rgb(NOT_FINITE), atol=0.02)


def rows_for(steps):
    kinds = {"embedding": [1 / 3], "blocks.*.attention": [2, 4], "blocks.*.feed_forward": [3, 5]}
    return [layer_row(step, 2.5, dict.fromkeys(FIGURES, kinds)) for step in steps]


def test_the_log_is_read_in_the_forward_order_without_rows_that_do_not_fit(capsys):
    first, second, third = rows_for([1, 2, 3])
    second["update"] = {"embedding": [1]}
    rows = [{"step": 0}, first, second, third, third | {"step": 4, "gradient": "high"}]
    history = read_layer_history(write_rows("layers.jsonl", rows))
    assert history.steps.tolist() == [1, 3] and "3 rows" in capsys.readouterr().err
    assert history.layers[1:4] == [
        "blocks.0.attention",
        "blocks.0.feed_forward",
        "blocks.1.attention",
    ]
    np.testing.assert_allclose(history.sizes[1, UPDATE], [0.333, 2, 3, 4, 5])
    assert read_layer_history(Path("none.jsonl")) is None


@pytest.mark.slow
def test_a_page_has_a_section_for_each_run_that_logged_its_layers(trained_run, monkeypatch):
    monkeypatch.setattr("lm.reports.layers.MOST_PICTURES", 1)
    for name, steps in (("brief", [1]), ("calm", range(1, 41))):
        write_rows(shutil.copytree(trained_run, Path(name)) / "layers.jsonl", rows_for(steps))
    page = lm.report(["brief", "calm", trained_run]).read_text("utf-8")
    assert "only after step 30" in page and "No layer stands out: from step 31 to step 40" in page
    assert page.count("Heat maps") == 1 and page.count("report on fewer runs") == 1
