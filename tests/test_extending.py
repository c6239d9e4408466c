"""Writes each file in docs/plugins.md and docs/extending.md, and runs the command after it."""

import gzip
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import lm
from lm import plugin
from lm.data.store.manifest import open_store
from tests.helpers import ROOT, column, prose, read_rows, saved, texts_of, write, write_rows


@pytest.fixture(autouse=True)
def notes(monkeypatch):
    write("notes/a.txt", prose(4000))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def run(command, status=0):
    program, *arguments = shlex.split(command)
    start = [sys.executable] + ["-m", "lm"] * (program == "lm")
    done = subprocess.run([*start, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def train_tiny(**changes):
    settings = {"train.steps": 10} | changes
    return lm.train("tiny", data="notes", out="run", overrides=settings, devices=1).path


def follow(heading, page="plugins"):
    """Writes a section's file, and returns its command."""
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    write(*re.search(r"^`(\S+)`:\n\n```python\n(.*?)```", section, re.S | re.M).groups())
    return re.search(r"```sh\n(.*?)```", section, re.S)[1]


def test_the_page_explains_every_name_that_a_plugin_may_import():
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    assert set(re.findall(r"\bplugin\.(\w+)", page)) == set(plugin.__all__)


@pytest.mark.slow
def test_a_loss_on_the_logits_logs_the_plain_one_and_follows_its_own():
    run(follow("An objective").replace("train.steps=", "train.precision=float32 train.steps="))
    in_float32 = train_tiny(**{"train.precision": "float32"})
    smoothed, plain = (column(name, "gradient_norm") for name in ("runs/smoothed", in_float32))
    assert column("runs/smoothed", "loss")[0] == pytest.approx(column("run", "loss")[0], abs=1e-3)
    # At first the prediction is uniform, so the smoothing's fifth of the loss has no gradient.
    assert smoothed[0] == pytest.approx(0.8 * plain[0], rel=1e-4)


@pytest.mark.slow
def test_an_optimizer_moves_each_weight_by_its_rate_and_resumes():
    command = follow("An optimizer")
    run(f"{command} --stop-at 3")
    before = saved("runs/lion")[1]
    run(f"{command} --stop-at 4")
    after, name = saved("runs/lion")[1], "blocks.0.feed_forward.up.kernel"
    moved = np.abs(after["parameters"][name] - before["parameters"][name])
    np.testing.assert_allclose(moved, 3e-4, rtol=1e-3)  # Lion takes only its update's sign.
    assert f"mu.{name}" in after["optimizer"] and f"nu.{name}" not in after["optimizer"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "name"), [("A feed-forward layer", "squared"), ("An attention mask", "sinks")]
)
def test_a_changed_model_learns_and_is_named_by_export(heading, name):
    # Heads that start on their neighbours would hardly miss what a window hides.
    run(follow(heading).replace("train.steps=", "model.neighbour_init=false train.steps="))
    plain = train_tiny(**{"model.neighbour_init": False})
    changed, usual = (column(folder, "loss") for folder in (f"runs/{name}", plain))
    assert changed[-1] < changed[0] - 1 and changed[-1] != pytest.approx(usual[-1], abs=1e-4)
    assert f"plug-in {name}.py" in run(f"lm sample runs/{name}", status=2)
    assert f"={name}" in run(f"lm --plugin {name}.py export runs/{name} exported", status=2)


@pytest.mark.slow
def test_a_source_gives_its_documents():
    texts = [prose(20, seed) for seed in range(5)]
    with closing(sqlite3.connect("notes.db")) as database, database:
        database.execute("CREATE TABLE documents (text TEXT)")
        database.executemany("INSERT INTO documents VALUES (?)", [[text] for text in texts * 2])
    run(follow("A source of data"))
    assert texts_of(open_store(Path("stores/notes"))) == texts


@pytest.mark.slow
def test_a_format_gives_its_rows():
    rows = "<row><id>1</id><text>salt &amp; pepper</text></row><row><text>café</text></row>"
    write("notes.xml.gz", gzip.compress(f"<table>{rows}</table>".encode()))
    run(follow("A file format"))
    assert texts_of(open_store(Path("stores/xml"))) == ["salt & pepper", "café"]


@pytest.mark.slow
def test_a_task_scores_what_the_model_does(trained_run):
    shutil.copytree(trained_run, "runs/mine")
    rows = [{"passage": "A cat sat.", "question": "a cat", "answer": a} for a in (True, False)]
    write_rows("benchmarks/boolq/validation.jsonl", rows)
    assert re.search(r"acc +50\.00", run(follow("A zero-shot task")))
    predictions = read_rows("results/predictions/mine/boolq.jsonl")
    assert [prediction["reference"] for prediction in predictions] == ["yes", "no"]
    prompt = "A cat sat.\nQuestion: a cat?\nAnswer:"
    scores = lm.load(trained_run).score([(prompt, " no"), (prompt, " yes")])
    assert predictions[0]["logprobs"] == pytest.approx([s.logprob for s in scores], abs=1e-4)


@pytest.mark.slow
def test_a_loop_of_ones_own_gets_the_commands_losses():
    printed = run(follow("Your own loop", "extending"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses == pytest.approx(column(train_tiny(), "loss"), abs=1e-3)
    assert "The likeliest next token:" in printed
