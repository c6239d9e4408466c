import json
import logging
import shutil
import threading
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.running import CheckpointConfig
from lm.config.schema import Config
from lm.runs.checkpoints import library, manifest, save
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.control.saver import Saver
from tests.helpers import GPT2, save_arrays, snapshot, write


def arrays(step):
    return {"parameters": {"a.b": np.random.default_rng(step).random(5000, np.float32)}}


def saved_run(name, *steps):
    run = RunFolder(Path(name))
    run.create(Config(model=GPT2), byte_tokenizer(), {})
    for step in steps:
        save_arrays(run, step, arrays(step))
    return run


@pytest.fixture
def run():
    return saved_run("run", 1, 2)


def names(run):
    return sorted(path.name for path in (run.path / "checkpoints").iterdir())


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:20], None])
def test_damage_to_any_file_that_is_read_is_named_and_passed_over(run, damage, capsys):
    files = snapshot(run.checkpoint(2) / "parameters")
    files |= {path: path.read_bytes() for path in run.checkpoint(2).glob(manifest.MANIFEST)}
    assert len(files) >= 7
    for path, data in files.items():
        write(path, damage(data)) if damage else path.unlink()
        np.testing.assert_equal(run.load_newest(["parameters"]), (1, arrays(1)))
        said = capsys.readouterr().err
        assert "checkpoints/2 is" in said and said.endswith("Passing over it.\n")
        assert path.name in said or path.suffix == ".json"
        write(path, data)


def test_stock_orbax_opens_a_checkpoint(run):
    from orbax.checkpoint import v1 as ocp

    wanted = {"parameters": {"a.b": np.empty(5000, "float32")}}
    found = ocp.load_checkpointables(run.checkpoint(2).absolute(), wanted)
    np.testing.assert_equal(found, arrays(2))


@pytest.mark.parametrize("name", ["x[1]", "a*b", "a\\b", "gs:", "my é", "caf\udce9", "r=1,a+@b"])
def test_any_folder_name_will_do(name):
    np.testing.assert_equal(saved_run(name, 1).load_newest(["parameters"]), (1, arrays(1)))


@pytest.mark.parametrize("name", ["x[1]", "O'Brien (2) & RUNNER~1 #3, 50%20 {a}; $!^`’"])
def test_no_name_that_windows_allows_needs_a_link(name, monkeypatch):
    def refuse(*_, **__):
        raise OSError(22, "A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    np.testing.assert_equal(saved_run(name, 1).load_newest(["parameters"]), (1, arrays(1)))


@pytest.mark.parametrize("top", ["gs", "s3", "az", "hf"])
def test_a_disk_that_is_mounted_under_a_clouds_name_is_not_taken_for_a_bucket(top):
    with library.plain_path(folder := Path("/", top, "runs")) as path:
        assert path.readlink() == folder and str(library.literal_path(path)) == str(path)


def test_a_gpus_arrays_are_copied_into_ordinary_memory_before_the_next_step(run, monkeypatch):
    from orbax.checkpoint._src.serialization import replica_slices

    transfer, copied = replica_slices.transfer_arrays_to_host, []

    def copying(given, *arguments, **options):
        time.sleep(0.05)  # A copy in the background would now come too late.
        own = [jax.device_put(array, may_alias=False) for array in given]  # A CPU would share them.
        copied.extend([options["enable_pinned_host_transfer"]] * len(given))
        return transfer(own, *arguments, **options)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", copying)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    expected = arrays(3) | {"optimizer": {"mu.a.b": np.arange(7, dtype="f4")}}
    groups = jax.tree.map(jax.numpy.array, expected)
    with Saver(run, CheckpointConfig(), None, lambda: None) as saver:
        saver.save(3, groups)
        jax.tree.map(lambda array: array.delete(), groups)  # as donating them does
        assert copied == [False, False]
    np.testing.assert_equal(run.load_newest(["parameters", "optimizer"]), (3, expected))


def test_a_gpus_arrays_are_fetched_one_by_one_and_orbax_is_given_those_shards(run, monkeypatch):
    from orbax.checkpoint._src.serialization import replica_slices

    fetched, written, get, data = [], [], jax.device_get, replica_slices.ReplicaSlice.data

    def noting(part):
        if not part.is_on_host:
            written.append(data(part))
        return data(part)

    monkeypatch.setattr(jax, "device_get", lambda shards: fetched.append(shards) or get(shards))
    monkeypatch.setattr(replica_slices.ReplicaSlice, "data", noting)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    on = partial(
        jax.NamedSharding, jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    )
    specs = {"a.whole": jax.P(), "b.halves": jax.P("a"), "c.quarters": jax.P(("a", "b"))}
    placed = {name: jax.device_put(np.arange(8.0), on(spec)) for name, spec in specs.items()}
    save_arrays(run, 3, {"parameters": placed})
    _, *copies = fetched  # The first says whether they are finite.
    assert list(map(len, copies)) == [1, 2, 4]
    assert {id(shard) for shards in copies for shard in shards} == set(map(id, written))


def test_a_read_that_fails_once_is_not_damage_nor_one_that_keeps_failing(run, monkeypatch):
    checksum, failures = manifest._checksum, [OSError(116, "Stale file handle")]

    def flaky(path):
        if failures:
            raise failures.pop()
        return checksum(path)

    monkeypatch.setattr(manifest, "_checksum", flaky)
    assert run.load_newest(["parameters"])[0] == 2 and not failures
    failures += [OSError(5, "Input/output error")] * 2
    with pytest.raises(lm.UserError, match=r"Cannot read.*Input/output"):
        run.load_newest(["parameters"])


def test_a_killed_save_is_ignored_and_cleared_and_nothing_else_is(run, capsys):
    shutil.copytree(run.checkpoint(2), "run/checkpoints/.3.unfinished")  # as format 1 left it
    for step in (0, 5):
        shutil.copytree(run.checkpoint(2) / "parameters", run.checkpoint(step) / "parameters")
    for step in (2, 5, 6):  # killed after the commit, before it, and before the first file
        write(f"run/checkpoints/.{step}.unfinished", "")
    assert run.load_newest(["parameters"])[0] == 2 and not capsys.readouterr().err
    save_arrays(run, 4, arrays(4))
    assert names(run) == ["0", "2", "4"]


def test_a_kill_while_one_is_pruned_leaves_none_that_looks_damaged(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda path, **_: (path / manifest.MANIFEST).unlink())
        run.checkpoints().prune(1, [])
    assert "1" in names(run) and run.checkpoints().listed() == [2]
    run.checkpoints().clear_unfinished()
    assert names(run) == ["2"]


def test_all_can_be_kept_and_one_that_is_linked_or_protected_is_never_pruned(run):
    save_arrays(run, 3, arrays(3), keep="all")
    assert run.steps() == [1, 2, 3]
    run.checkpoint(1).rename("archive")
    run.checkpoint(1).symlink_to(Path("archive").absolute())
    before = snapshot("archive")
    run.checkpoint(2).chmod(0o555)
    save_arrays(run, 4, arrays(4), keep=1)
    assert run.steps() == [1, 2, 4] and snapshot("archive") == before


def test_a_full_disk_leaves_earlier_checkpoints_and_nothing_of_the_new_one(run, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(save, "write_checksums", full)
    with pytest.raises(lm.UserError, match=r"No space.*intact"):
        save_arrays(run, 3, arrays(3), keep=1)
    assert [name for name in names(run) if not name.startswith(".3.unfinished")] == ["1", "2"]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_weights_that_are_not_finite_are_not_saved(run, monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    save_arrays(run, 9, arrays(9))
    with pytest.raises(lm.UserError, match="not finite"):
        save_arrays(run, 10, arrays(3) | {"optimizer": {"mu.a.b": np.array([1, np.inf], "f4")}})
    assert names(run) == ["2", "9"]


def test_a_later_format_is_not_mistaken_for_damage(run):
    write(run.checkpoint(2) / manifest.MANIFEST, json.dumps({"format_version": 99}))
    assert run.load_newest(["parameters"])[0] == 1  # Its checksum shows that this one is damage.
    write(run.checkpoint(3) / manifest.MANIFEST, json.dumps({"format_version": 99}))
    with pytest.raises(lm.UserError, match="Upgrade lm"):
        run.load_newest(["parameters"])


def test_loads_that_overlap_leave_logging_as_it_was(run):
    def settings():
        absl = logging.getLogger("absl")
        return absl.level, list(absl.filters), list(logging.getLogger().handlers)

    before, first, second = settings(), library.orbax(), library.orbax()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert settings() == before
    found = []
    threads = [
        threading.Thread(target=lambda: found.append(run.load_newest(["parameters"])))
        for _ in range(2)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_equal(found, [(2, arrays(2))] * 2)
    assert settings() == before


def test_a_model_is_the_newest_checkpoint_or_the_one_named(trained_run):
    newest, last, earlier = (
        lm.load(path).score([("the", " cat")])
        for path in (trained_run, trained_run / "checkpoints/40", trained_run / "checkpoints/20")
    )
    assert newest == last != earlier
    with pytest.raises(lm.UserError, match="It has: 20, 40"):
        lm.load(trained_run / "checkpoints/7")
