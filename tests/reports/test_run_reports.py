import re
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.experiments.histories import by_seed, read_histories
from lm.locks import locked
from lm.reports.curves import curve
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import GPT2, read_rows, write, write_rows


def logged(name, losses, **changes):
    """A run of 128 tokens a step, at half a second each, that is validated at every step."""
    settings = {"train.batch_size": 2} | {k.replace("__", "."): v for k, v in changes.items()}
    run = RunFolder(Path(name))
    run.create(Config(model=GPT2).changed(settings), byte_tokenizer(), {"fingerprint": "abc"})
    rows = [
        {"step": step, "loss": loss, "val_loss": loss, "tokens_per_second": 256}
        for step, loss in enumerate(losses, start=1)
    ]
    write_rows(run.metrics, rows)
    return run


def groups_in(*folders):
    return by_seed(read_histories([Path(folder) for folder in folders]))


def test_seeds_are_one_line_with_a_band_on_each_axis():
    logged("runs/a0", [4, 2, 1])
    logged("runs/a1", [6, 3], train__seed=1)
    logged("runs/b", [5], train__seed=2, model__dropout=0.1)
    seeds, other = groups_in("runs", "runs/a0")
    assert (seeds.name, other.name) == ("a0, a1", "b")
    assert seeds.last("val_loss") == (2, 2.5, pytest.approx(0.5**0.5))
    for axis, unit in (("steps", 1), ("tokens", 128), ("time", 0.5)):
        expected = [np.array([1, 2, 3]) * unit, [5, 2.5, 1], [4, 2, 1], [6, 3, 1]]
        np.testing.assert_allclose(curve(seeds, "loss", axis), expected)


def test_a_repeat_of_one_seed_is_no_spread_and_like_names_are_told_apart():
    logged("x/run", [1]), logged("y/run", [2])
    assert [group.name for group in groups_in("x", "y")] == ["x/run", "y/run"]


def test_a_long_run_is_averaged_and_a_lost_value_is_left_out():
    logged("run", [None, *range(2, 1002)])
    line = curve(*groups_in("run"), "loss", "steps")
    np.testing.assert_allclose([line.x, line.mean], [np.arange(4, 1000, 5)] * 2)


def test_runs_that_are_still_going_with_their_differences_and_samples():
    going = logged("<b>$going", [3, 2], train__sample_prompt="<script>")
    write(going.metrics, going.metrics.read_bytes() + b'{"step": 3, "lo')
    write_rows(going.samples, [{"step": 2, "prompt": "<script>", "text": "<img>日本"}])
    logged("starting", [], model__layers=3).metrics.unlink()
    before = going.metrics.read_bytes()
    with locked(going.path):
        page = lm.report([going.path, "starting"]).read_text("utf-8")
    assert going.metrics.read_bytes() == before
    assert "2 of 1000" in page and "2.0000" in page and "not yet" in page
    differing = page.split('id="differing"')[1].split("</table>")[0]
    assert re.findall(r"<tr><th>(\w+\.\w+)</th>", differing) == [
        "model.layers",
        "train.sample_prompt",
    ]
    assert "&lt;img&gt;日本" in page and not re.search(r"<script|<img>|<b>\$", page)


@pytest.mark.slow
def test_a_real_run_has_every_curve(trained_run):
    [group] = groups_in(trained_run)
    rows = read_rows(trained_run / "metrics.jsonl")
    for column in ("loss", "bits_per_byte", "learning_rate", "gradient_norm"):
        assert curve(group, column, "steps").mean.tolist() == [row[column] for row in rows]
    speeds = [row["tokens_per_second"] for row in rows[1:]]  # The first step was compiled.
    assert curve(group, "tokens_per_second", "steps").mean.tolist() == speeds
    assert lm.report(trained_run, out="a.png", against="time").read_bytes()[1:4] == b"PNG"


def test_someone_elses_report_is_not_replaced():
    logged("run", [1])
    write("report.html", "mine")
    with pytest.raises(lm.UserError, match="--out"):
        lm.report("run")
    assert Path("report.html").read_text() == "mine"
