"""Makes each change in docs/extending.md to a copy of lm, and runs the command that follows it."""

import gzip
import json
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
from lm.data.store.manifest import open_store
from tests.helpers import ROOT, column, prose, read_rows, saved, texts_of, write, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def checkout(monkeypatch):
    for folder in ("lm", "configs"):
        shutil.copytree(ROOT / folder, folder)
    write("notes/a.txt", prose(4000))
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def run(command, status=0):
    program, *arguments = shlex.split(command)
    start = [sys.executable] + ["-m", "lm"] * (program == "lm")
    done = subprocess.run([*start, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def train_tiny():
    return lm.train("tiny", data="notes", out="run", overrides={"train.steps": 10}, devices=1).path


def follow(heading):
    """Makes a section's changes, and returns its command."""
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    path = None
    for name, kind, body in re.findall(
        r"(?:^`(\S+)`:\n\n)?```(\w+)\n(.*?)```", section, re.S | re.M
    ):
        path = Path(name) if name else path
        if kind == "sh":
            return body
        if kind == "diff":
            old, new = (
                "".join(line[1:] + "\n" for line in body.splitlines() if not line.startswith(sign))
                for sign in "+-"
            )
            assert path.read_text("utf-8").count(old) == 1, f"{path} has changed"
            body = path.read_text("utf-8").replace(old, new)
        write(path, body)
    raise AssertionError(f"{heading} has no command.")


def test_an_objective_scores_the_second_halves_alone():
    run(follow("An objective"))
    held_out = json.loads(Path("runs/prefix/config.json").read_text())["corpus"][
        "validation_tokens"
    ]
    windows, rest = divmod(held_out - 1, 128)
    assert column("runs/prefix", "val_tokens")[-1] == 64 * windows + max(0, rest - 64)
    first, *_, last = column("runs/prefix", "loss")
    assert last < first - 1


def test_a_loss_on_the_logits_logs_the_plain_one_and_follows_its_own():
    run(follow("A loss"))
    smoothed, plain = (column(name, "gradient_norm") for name in ("runs/smoothed", train_tiny()))
    assert column("runs/smoothed", "loss")[0] == pytest.approx(column("run", "loss")[0], abs=1e-3)
    # At first the prediction is uniform, so the smoothing's tenth of the loss has no gradient.
    assert smoothed[0] == pytest.approx(0.9 * plain[0], rel=1e-4)


def test_an_optimizer_moves_each_weight_by_its_rate_and_resumes():
    command = follow("An optimizer")
    run(f"{command} --stop-at 3")
    before = saved("runs/lion")[1]
    run(f"{command} --stop-at 4")
    after, name = saved("runs/lion")[1], "blocks.0.feed_forward.up.kernel"
    moved = np.abs(after["parameters"][name] - before["parameters"][name])
    np.testing.assert_allclose(moved, 3e-4, rtol=1e-3)  # Lion takes only its update's sign.
    assert f"mu.{name}" in after["optimizer"] and f"nu.{name}" not in after["optimizer"]


def test_a_block_setting_changes_the_model_and_is_named_by_export():
    run(follow("A block setting"))
    parallel, serial = (column(name, "loss") for name in ("runs/parallel", train_tiny()))
    assert parallel[0] == pytest.approx(serial[0])  # Either block starts as the identity.
    assert parallel[-1] < parallel[0] - 1 and parallel[-1] != pytest.approx(serial[-1], abs=1e-4)
    assert "model.parallel_block=true" in run("lm export runs/parallel exported", status=2)


def test_a_source_gives_its_documents():
    texts = [prose(20, seed) for seed in range(5)]
    with closing(sqlite3.connect("notes.db")) as database, database:
        database.execute("CREATE TABLE documents (text TEXT)")
        database.executemany("INSERT INTO documents VALUES (?)", [[text] for text in texts * 2])
    run(follow("A source of data"))
    assert texts_of(open_store(Path("stores/notes"))) == texts


def test_a_format_gives_its_rows():
    rows = "<row><id>1</id><text>salt &amp; pepper</text></row><row><text>café</text></row>"
    write("notes.xml.gz", gzip.compress(f"<table>{rows}</table>".encode()))
    run(follow("A file format"))
    assert texts_of(open_store(Path("stores/xml"))) == ["salt & pepper", "café"]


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


def test_a_loop_of_ones_own_gets_the_commands_losses():
    printed = run(follow("Your own loop"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses == pytest.approx(column(train_tiny(), "loss"), abs=1e-3)
    assert "The likeliest next token:" in printed
