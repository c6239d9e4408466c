import json
import os
import signal
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.presets import read_config
from lm.evaluation import callbacks
from lm.training.control.trainer import Trainer
from lm.training.logs import trackers
from tests.helpers import (
    QUICK,
    as_arguments,
    column,
    finish,
    prose,
    read_rows,
    start,
    train_quickly,
    write,
)
from tests.outputs import files_holding


@pytest.fixture(autouse=True)
def corpus():
    return write("corpus.txt", prose(400))


def test_bits_a_byte_count_the_text_that_the_tokens_spell():
    write("val.txt", text := "the cat sat on é " * 9)
    train_quickly(data__tokenizer="bpe:280", data__val="val.txt")
    *_, last = read_rows("run/metrics.jsonl")
    bits = last["val_loss"] * last["val_tokens"] / np.log(2)
    assert last["val_bits_per_byte"] == pytest.approx(bits / len(text.encode()))
    assert last["bits_per_byte"] < last["loss"] / np.log(2) / 2
    assert last["muon_learning_rate"] == pytest.approx(last["learning_rate"] * 0.03 / 8e-3)


@pytest.mark.slow
def test_samples_tasks_and_a_trace_during_training():
    settings = {"log.sample_every": 3, "log.tasks": "lambada", "log.tasks_every": 6}
    run = train_quickly(log__data_dir="demo", log__profile=True, **settings)
    samples = read_rows("run/samples.jsonl")
    assert [sample["step"] for sample in samples] == [3, 6]
    assert samples[-1]["text"] == callbacks.sample_text(run.load()._loaded, "")
    [result] = lm.evaluate(run.path, "lambada", demo=True)
    assert column("run", "lambada/perplexity") == [None] * 5 + [result["metrics"]["perplexity"]]
    assert list(Path("run/profile").rglob("*.xplane.pb"))


def test_a_sample_that_fails_stops_nothing(capsys):
    run = train_quickly(data__tokenizer="char", log__sample_every=2, train__sample_prompt="Ω")
    assert run.step == 6 and "samples or tasks of step 2 failed" in capsys.readouterr().err


def test_tensorboard_gets_every_step():
    from tensorboardX.proto.event_pb2 import Event

    train_quickly(log__tensorboard=True)
    [data], losses = [path.read_bytes() for path in Path("run/tensorboard").iterdir()], {}
    while data:  # TFRecord: a length, a checksum, the event, a checksum
        [length] = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses.update((event.step, v.simple_value) for v in event.summary.value if v.tag == "loss")
    assert losses == dict(enumerate(column("run", "loss"), start=1))


@pytest.fixture
def wandb(monkeypatch, tmp_path, server):
    """Offline, with no login, and with a server of our own as its only address."""
    import wandb

    settings = {"MODE": "offline", "BASE_URL": server.url, "ERROR_REPORTING": "false"}
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true", "SILENT": "true"}
    for name, value in (
        settings | {f"{d}_DIR": tmp_path for d in ("CACHE", "CONFIG", "DATA")}
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    yield wandb
    wandb.teardown()


def wandb_records():
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = Path("run/wandb").glob(f"offline-*/run-{Path('run/wandb-id.txt').read_text()}.wandb")
    data = path.read_bytes()[7:]
    while data:  # LevelDB's log: a checksum, a length, a type, the record
        length = struct.unpack_from("<H", data, 4)[0]
        yield Record.FromString(data[7 : 7 + length])
        data = data[7 + length :]


@pytest.mark.slow
def test_a_missing_login_is_found_before_the_corpus_is_read(wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    Path("corpus.txt").unlink()
    with pytest.raises(lm.UserError, match="wandb login"):
        train_quickly(log__wandb="project")


@pytest.mark.slow
def test_a_crash_shows_as_failed_and_a_run_deleted_online_names_its_file(wandb, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "validate", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_quickly(log__wandb="project", stop_at=2)
    wandb.teardown()
    assert [r.exit.exit_code for r in wandb_records() if r.HasField("exit")] == [1]

    def deleted(**_):
        raise wandb.errors.CommError("run was previously created and deleted; try a new run id")

    monkeypatch.setattr(wandb, "init", deleted)
    with pytest.raises(lm.UserError, match=r"delete run/wandb-id\.txt"):
        train_quickly(log__wandb="project")


@pytest.mark.slow
def test_weights_and_biases_gets_every_step_offline(wandb):
    train_quickly(log__wandb="project")
    wandb.teardown()
    assert [r.exit.exit_code for r in wandb_records() if r.HasField("exit")] == [0]
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        for record in wandb_records()
    ]
    found = {row["step"]: row["loss"] for row in rows if "loss" in row}
    assert found == dict(enumerate(column("run", "loss"), start=1))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It finds its children in /proc.")
def test_sigterm_to_weights_and_biases_own_process_too_still_gives_143(wandb, monkeypatch):
    def children():
        lists = Path("/proc/self/task").glob("*/children")
        return {int(pid) for path in lists for pid in path.read_text().split()}

    def terminate(self):
        [service] = children() - before
        os.kill(service, signal.SIGTERM)
        os.waitid(os.P_PID, service, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGTERM)
        begin(self)

    before, begin = children(), Trainer._begin
    monkeypatch.setattr(Trainer, "_begin", terminate)
    with pytest.raises(SystemExit) as exit_:
        train_quickly(log__wandb="project")
    assert exit_.value.code == 143 and Path("run/checkpoints/1").exists()


@pytest.mark.slow
def test_weights_and_biases_gets_no_secret_and_no_absolute_path(wandb, server, monkeypatch):
    server.pages["/a.txt?token=abracadabra"] = (200, {}, prose(400, seed=1).encode())
    sources = f"{server.url}/a.txt?token=abracadabra", write("private-home/b.txt", prose(400, 2))
    monkeypatch.delenv("WANDB_X_DISABLE_META")
    data = [f"--data={sources[0]}", f"--data={sources[1].absolute()}"]
    finish(start("lm", "train", *as_arguments(QUICK), "log.wandb=project", *data, "--out=run"))
    sent = "".join(map(str, wandb_records()))
    assert "val_loss/b.txt" in sent and "token=***" in sent
    assert str(Path.cwd()) not in sent and not files_holding(["abracadabra"], "run")


def test_a_missing_extra_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(lm.UserError, match="EXTRAS=wandb"):
        train_quickly(log__wandb="project")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({}, "def"),
        ({"data.sources": ["novel.txt"]}, ""),
        ({"data.sources": ["builtin:python", "novel.txt"]}, ""),
        ({"data.sources": ["novel.txt"], "train.sample_prompt": "It was"}, "It was"),
    ],
)
def test_the_default_preset_prompts_with_code_only_on_code(settings, prompt):
    assert callbacks.sample_prompt(read_config("tiny", settings), None) == prompt
