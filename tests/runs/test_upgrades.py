"""Old records come out of `lm.upgrades` complete, and new ones are written in the newest format."""

import copy
import json
import shutil
from pathlib import Path

import pytest

import lm
from lm import upgrades
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.config.toml import dotted
from lm.data.store import manifest as stores
from lm.evaluation import results
from lm.runs import record as run_records
from lm.runs.checkpoints import manifest as checkpoints
from lm.runs.folder import RunFolder
from lm.tokenizer import base as tokenizers
from lm.training.setup.resolve import resolve_run
from tests.helpers import GPT2, ROOT, edit_json, prepare, prose, random_run, write

RELEASED = ROOT / "tests/released"
STEPS = {
    "config.json": (lambda record: upgrades.run(record, lambda: "t"), run_records),
    "lm-checkpoint.json": (upgrades.checkpoint, checkpoints),
    "lm-store.json": (upgrades.store, stores),
    "lm-tokenizer.json": (upgrades.tokenizer, tokenizers),
    "results.json": (upgrades.result, results),
}


def test_an_old_record_gets_every_setting_and_so_depends_on_no_default():
    """If this fails for a new setting, give it in lm/upgrades.py the value that old runs had."""
    run = upgrades.run({"format_version": 1}, lambda: "t")
    assert (
        dotted({name: run[name] for name in Config.model_fields}).keys() == Config().flat().keys()
    )
    checkpoint = upgrades.checkpoint({"format_version": 2, "identity": {"model": {}}})
    assert checkpoint["identity"]["model"].keys() == ModelConfig().model_dump().keys()


@pytest.mark.parametrize("name", STEPS)
def test_a_step_reaches_the_newest_format_and_changes_nothing_else(name):
    upgrade, module = STEPS[name]
    paths = [path for path in RELEASED.rglob(name) if path.parent.name != "vocabulary"]
    for path in paths:
        stored = json.loads(path.read_bytes())
        record = stored[0] if isinstance(stored, list) else stored
        original, upgraded = copy.deepcopy(record), upgrade(record)
        assert upgraded["format_version"] == module.FORMAT_VERSION
        assert record == original and upgrade(record) == upgraded == upgrade(upgraded)
    assert len(paths) > 3


def test_the_newest_format_is_always_written():
    random_run("run", GPT2, prepare(write("a.txt", prose(99)), out="store").tokenizer)
    for path in (
        "run/config.json",
        "run/checkpoints/1/lm-checkpoint.json",
        *Path("store").glob("*.json"),
    ):
        module = STEPS[Path(path).name][1]
        assert json.loads(Path(path).read_bytes())["format_version"] == module.FORMAT_VERSION
    assert stores.open_store(Path("store")).reader == stores.READER


def test_the_first_releases_run_gets_what_it_did_not_record():
    run = RunFolder(RELEASED / "691eb3e/muon")
    record = run.record()
    assert not run.config().data.extract and Config().data.extract
    assert (record.earlier, record.corpus["reader"]) == ([], 1)
    assert record.tokenizer == stores.open_store(RELEASED / "691eb3e/store").tokenizer.fingerprint
    assert record.id == run.record().id != RunFolder(RELEASED / "691eb3e/adamw").record().id


def test_an_old_store_has_its_reader_and_its_sources():
    joined = stores.open_store(RELEASED / "6641f10/two-sources")
    [source] = joined.by_source()
    assert (joined.reader, source.name, len(source.train)) == (1, "corpus.txt, more", 1617)
    assert stores.open_store(RELEASED / "02684ca/store").reader == 2


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("corpus", 3, "corpus is 3"),
        ("request", {"keys": 3}, "request.* is"),
        ("model.layers", "x", "model.layers is 'x'"),
        ("format_version", 0, "format_version is 0"),
    ],
)
def test_a_wrong_value_in_an_old_record_is_named(key, value, named):
    run = RunFolder(Path(shutil.copytree(RELEASED / "691eb3e/muon", "run")))
    edit_json(run.settings, key, value)
    with pytest.raises(lm.UserError, match=named):
        run.record(), run.config()


def test_a_job_knows_the_corpora_that_its_starting_weights_saw():
    shutil.copytree(RELEASED / "34ef3a0", ".", dirs_exist_ok=True)
    first = RunFolder(Path("mixture")).record().corpus
    edit_json("branch/config.json", "corpus.fingerprint", "second")
    record = upgrades.run(json.loads(Path("branch/config.json").read_bytes()), lambda: "")
    write("branch/config.json", json.dumps(record | {"earlier": [first]}))

    def earlier(init=None, branch=None):
        job = resolve_run(None, "corpus.txt", "new", init, None, branch)
        return [corpus["fingerprint"] for corpus in job.earlier()]

    both = [first["fingerprint"], "second"]
    assert earlier() == [] and earlier(init="mixture") == both[:1]
    assert earlier(init="branch/checkpoints/5") == earlier(branch="branch/checkpoints/5") == both


def test_a_password_that_an_old_run_stored_is_not_passed_on():
    run = RunFolder(Path(shutil.copytree(RELEASED / "6641f10/muon", "run")))
    edit_json(run.settings, "corpus.sources", ["https://me:sesame@example.com/a.txt"])
    [corpus] = resolve_run(None, "a.txt", "new", "run", None).earlier()
    assert "example.com/a.txt" in str(corpus) and "sesame" not in str(corpus)
