import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.storage import checkpoints
from lm.storage.run import RunFolder
from tests.helpers import write


def arrays(step):
    return {"parameters": {"a.b": np.random.default_rng(step).random(5000, np.float32)}}


@pytest.fixture
def run():
    run = RunFolder(Path("run"))
    for step in (1, 2):
        run.save(step, arrays(step), keep=2)
    return run


def flip_a_bit(data):
    return data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:100]])
def test_damage_is_named_and_passed_over(run, damage, capsys):
    files = [path for path in run.checkpoint(2).rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    write(largest, damage(largest.read_bytes()))
    np.testing.assert_equal(run.load_newest(["parameters"]), (1, arrays(1)))
    assert "checkpoints/2 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["x[1]", "a*b", "a\\b", "gs:", "my runs/é", "caf\udce9"])
def test_any_folder_name_will_do(name):
    RunFolder(Path(name)).save(1, arrays(1), keep=1)
    np.testing.assert_equal(RunFolder(Path(name)).load_newest(["parameters"]), (1, arrays(1)))


def test_a_read_that_fails_once_is_not_damage(run, monkeypatch):
    read_versioned, failures = checkpoints.read_versioned, [OSError(116, "Stale file handle")]

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return read_versioned(*arguments)

    monkeypatch.setattr(checkpoints, "read_versioned", flaky)
    assert run.load_newest(["parameters"])[0] == 2 and not failures


def test_a_killed_save_is_ignored_and_cleared(run):
    shutil.copytree(run.checkpoint(2), "run/checkpoints/.3.unfinished")
    assert run.load_newest(["parameters"])[0] == 2
    run.save(4, arrays(4), keep=2)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["2", "4"]


def test_a_full_disk_leaves_earlier_checkpoints(run, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoints, "write_json", full)
    with pytest.raises(lm.UserError, match=r"No space.*intact"):
        run.save(3, arrays(3), keep=1)
    assert run.steps() == [1, 2]


def test_a_later_format_is_not_mistaken_for_damage(run):
    write(run.checkpoint(2) / checkpoints.MANIFEST, json.dumps({"format_version": 99}))
    with pytest.raises(lm.UserError, match="Upgrade lm"):
        run.load_newest(["parameters"])


def test_a_model_is_the_newest_checkpoint_or_the_one_named(trained_run):
    newest, last, earlier = (
        lm.load(path).score([("the", " cat")])
        for path in (trained_run, trained_run / "checkpoints/40", trained_run / "checkpoints/20")
    )
    assert newest == last != earlier
    with pytest.raises(lm.UserError, match="It has: 20, 40"):
        lm.load(trained_run / "checkpoints/7")
