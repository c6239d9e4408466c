"""Stored JSON that parses and is wrong: the file and the key are named, with no traceback."""

import json
import shutil
from pathlib import Path

import pytest

import lm
from lm.data.store.manifest import open_store
from lm.evaluation.folder import ResultsFolder
from lm.exchange.models import find_model
from lm.experiments.histories import read_histories
from lm.reports.evaluation import write_reports
from lm.runs.folder import RunFolder
from tests.helpers import ROOT, edit_json, write


@pytest.fixture(autouse=True)
def files(trained_run):
    shutil.copytree(trained_run, "run")
    write("run/best.json", '{"format_version": 1, "step": 20, "val_loss": 1, "stopped_at": null}')
    for name in ("store", "results"):
        shutil.copytree(ROOT / "tests/released/8f5e2ec" / name, name)


def open_run():
    read_histories([Path("run")])
    find_model("run/checkpoints/40").tokenizer.encode("a b")


def open_results():
    write_reports(ResultsFolder(Path("results")))


OPENERS = {
    "run/config.json": open_run,
    "run/best.json": open_run,
    "run/lm-tokenizer.json": open_run,
    "run/checkpoints/40/lm-checkpoint.json": open_run,
    "run/checkpoints/40/optimizer/lm-checksums-0.json": lambda: (
        RunFolder(Path("run")).checkpoints().load(40, ["optimizer"])
    ),
    "store/lm-store.json": lambda: open_store(Path("store")).train.read(0, 9),
    "results/results.json": lambda: ResultsFolder(Path("results")).read(),
}


@pytest.mark.parametrize(
    ("path", "key", "value", "named"),
    [
        ("run/config.json", "model.layers", "many", "model.layers is 'many'"),
        ("run/config.json", "model.layers", 2, "model.layers is 1, and"),
        ("run/config.json", "corpus", None, "corpus is None"),
        ("run/config.json", "starts", [{}], "starts.0.step is missing"),
        ("run/config.json", "request.keys", 3, "request.keys is 3"),
        ("run/config.json", "checkpoint.keep", "most", "checkpoint.keep is 'most'"),
        ("run/best.json", "val_loss", None, "val_loss is None"),
        ("run/lm-tokenizer.json", "pattern", "(", "pattern is '('"),
        ("run/lm-tokenizer.json", "end_of_text", 999, "end_of_text has the id 999"),
        ("run/lm-tokenizer.json", "tokens.5", "AA==", "tokens has one twice"),
        ("run/lm-tokenizer.json", "tokens.5", "?", "tokens has '?'"),
        ("run/checkpoints/40/lm-checkpoint.json", "identity.step", "x", "fails its checksum"),
        ("store/lm-store.json", "train.0.dtype", "<f4", "train.0.dtype is '<f4'"),
        ("store/lm-store.json", "train.0.tokens", 10**9, "train.0 lies beyond"),
        ("results/results.json", "0.metrics.acc", "high", "0.metrics.acc is 'high'"),
        ("results/results.json", "1.protocol", {}, "1.protocol.shots is missing"),
    ],
)
def test_the_file_and_the_key_are_named(path, key, value, named):
    edit_json(path, key, value)
    with pytest.raises(lm.UserError) as error:
        OPENERS[path]()
    assert Path(path).name in str(error.value) and named in str(error.value)


def keys_of(value, depth=3):
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, item in inner:
        if "." not in str(key):
            yield str(key)
            if isinstance(item, dict | list) and depth > 1:
                yield from (f"{key}.{rest}" for rest in keys_of(item, depth - 1))


@pytest.mark.slow
@pytest.mark.parametrize("path", OPENERS)
def test_no_wrong_value_anywhere_gives_a_traceback(path):
    original, refused = Path(path).read_bytes(), 0
    for key in keys_of(json.loads(original)):
        for value in (None, -1, "?", [{}], {}):
            edit_json(write(path, original), key, value)
            try:
                OPENERS[path]()
            except lm.UserError:
                refused += 1
    for content in ("[]", "null", "[" * 100_000):
        write(path, content)
        with pytest.raises(lm.UserError, match=Path(path).name):
            OPENERS[path]()
    assert refused > 5


@pytest.mark.slow
def test_a_bad_prediction_is_named_by_its_line():
    write("results/predictions/muon/lambada.jsonl", '{"row": 0}\n{"row": null}\n')
    with pytest.raises(lm.UserError, match=r"Line 2 of .*lambada\.jsonl is damaged: row is None"):
        open_results()
