"""Things that go wrong around a run: its tokens, the cache, odd names and absurd sizes."""

import codecs
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import lm
from lm.cli.process import command_line, run, show
from lm.data.read_ahead import BATCHES_AHEAD
from lm.data.store.tokens import Span, Tokens
from lm.ingest import checksums
from lm.objectives import objective_of
from lm.objectives.settings import load_config
from lm.planning.disk import checkpoints_at_once
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.control.trainer import Trainer
from tests.helpers import (
    GPT2,
    QUICK,
    ROOT,
    as_arguments,
    finish,
    prepare,
    prose,
    random_run,
    saved,
    snapshot,
    start,
    train_quickly,
    write,
)

ESCAPE = "a\x1b[2Jb"


@pytest.fixture(autouse=True)
def corpus():
    write("corpus.txt", prose(150))


def after_step(monkeypatch, step, action):
    advance = Trainer.advance

    def interfering(self, *arguments):
        advance(self, *arguments)
        if self.step == step:
            action()

    monkeypatch.setattr(Trainer, "advance", interfering)


@pytest.mark.slow
def test_tokens_cut_short_in_mid_run_give_a_message_after_a_save(monkeypatch):
    for name, step in {"train": 1, "val": 2}.items():
        write(f"ids/{name}.bin", (step * np.arange(3000) % 251).astype("<u2").tobytes())
    after_step(monkeypatch, 2, lambda: os.truncate("ids/train.bin", 10))
    with pytest.raises(lm.UserError, match=r"train\.bin was changed while it was in use"):
        lm.train(data="ids", out="run", overrides=QUICK | {"train.steps": 20}, devices=1)
    assert 2 <= saved("run")[0] <= 2 + BATCHES_AHEAD  # Those may have been read already.


@pytest.mark.slow
def test_deleting_the_cache_in_mid_run_loses_nothing(monkeypatch):
    expected = train_quickly("undisturbed").val_loss
    after_step(monkeypatch, 2, lambda: shutil.rmtree(os.environ["LM_CACHE"]))
    with pytest.raises(lm.UserError, match=r"\.tokens can no longer be read"):
        train_quickly()
    assert saved("run")[0] == 6 and train_quickly().val_loss == expected


def test_a_file_that_is_rewritten_is_noticed_and_one_that_is_touched_is_not():
    path = write("ids.bin", bytes(range(100)))
    tokens = Tokens([Span(path, "|u1", 0, 100)], 256)
    assert tokens.read(5, 7).tolist() == [5, 6]
    os.utime(path, (1, 1))
    assert tokens.read(7, 8).tolist() == [7]
    write(path, bytes(100))
    with pytest.raises(lm.UserError, match="was changed"):
        tokens.read(5, 7)


@pytest.mark.parametrize("junk", [b"", b"\xff\xfe", b"0" * 64, b'{"format_version": 1}'])
def test_a_bad_cache_entry_is_made_again(junk, monkeypatch):
    monkeypatch.setattr(checksums, "_SETTLED_NANOSECONDS", -(10**12))
    first = prepare("corpus.txt", tokenizer="bpe:270")
    entries = {p: data for p, data in snapshot(os.environ["LM_CACHE"]).items() if data}
    assert {"checksums", "tokenizers", "stores"} <= {part for p in entries for part in p.parts}
    for path in entries:
        write(path, junk)
    again = prepare("corpus.txt", tokenizer="bpe:270")
    assert (again.folder, again.fingerprint) == (first.folder, first.fingerprint)
    assert all(path.read_bytes() != junk for path in entries)


@pytest.mark.slow
def test_compiled_programs_that_a_full_disk_cut_short_are_made_again(trained_run, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    command = ("sample.py", trained_run, "the", "--max-tokens", 2, "--seed", 0)
    first = finish(start(*command))
    entries = list(Path(os.environ["LM_CACHE"], "compiled").glob("*-cache"))
    for path in entries:
        write(path, path.read_bytes()[:9])
    assert entries and finish(start(*command)) == first
    assert all(path.stat().st_size > 9 for path in entries if path.exists())


@pytest.mark.parametrize("name", ["predictions/mine.jsonl", "results.csv", "report.html"])
def test_an_evaluation_never_writes_over_the_users_own_files(trained_run, name):
    folders = [write(f"new/{name}", "mine") and "new"]
    if "/" not in name:
        shutil.copytree(ROOT / "tests/released/8f5e2ec/results", "used")
        folders.append(write(f"used/{name}", "mine") and "used")
    for folder in folders:
        before = snapshot(folder)
        with pytest.raises(lm.UserError, match=f"{name.split('/')[0]} is not from lm"):
            lm.evaluate(trained_run, demo=True, out=folder)
        assert snapshot(folder) == before


def test_what_a_killed_export_left_is_removed(trained_run):
    write(".my[1].unfinished-0a1b2c/model.safetensors", "half")
    theirs = write(".my[1].unfinished-notes/a", "")
    lm.export(trained_run, "my[1]")
    assert list(Path().glob(".my*")) == [theirs.parent]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"checkpoint.keep": 100_000, "train.eval_every": 0}, 4),
        ({"checkpoint.keep": "all", "checkpoint.keep_best": False, "train.steps": 20_001}, 5),
        ({"checkpoint.keep": "all", "train.eval_every": 2000, "log.sample_every": 3000}, 14),
        ({"checkpoint.keep": 2}, 4),
        ({"checkpoint.keep": 2, "train.steps": 100}, 1),
    ],
)
def test_the_checkpoints_that_will_be_written_are_counted(settings, count):
    settings = {"checkpoint.every": 5000, "train.steps": 20_000} | settings
    assert checkpoints_at_once(load_config("tiny", settings)) == count


@pytest.mark.parametrize(
    "key", ["train.batch_size", *(f"model.{k}" for k in ("layers", "width", "hidden", "context"))]
)
def test_an_absurd_size_is_refused_with_its_limit(key):
    with pytest.raises(lm.UserError, match=f"{key} is 1000000000, but .* (4096|16777216)"):
        lm.plan(overrides={key: 10**9})


def test_the_largest_sizes_get_a_plan_and_absurd_counts_of_machines_do_not(run_here):
    largest = {"train.batch_size": 2**24, "model.layers": 4096, "model.context": 2**24 - 3}
    status, out, _ = run_here("train", "--dry-run", "--data", "corpus.txt", *as_arguments(largest))
    assert status == 2 and "does not fit" in out
    for name in ("hosts", "devices"):
        with pytest.raises(lm.UserError, match=f"--{name} can be .* at most"):
            lm.plan(data="corpus.txt", **{name: 10**9})


@pytest.mark.parametrize("weight", ["1e308", "5e-324"])
def test_weights_of_any_size_give_their_shares(weight):
    sources = ["corpus.txt", str(write("other.txt", prose(150, seed=1)))]
    settings = QUICK | {"data.weights": f"{weight},{weight}"}
    planned = lm.plan(data=sources, overrides=settings).figures["sources"]
    sets = objective_of(load_config("tiny", settings)).datasets(prepare(*sources)).validation
    assert [each["share"] for each in planned] == [each.weight for each in sets] == [0.5, 0.5]


def test_init_obeys_a_sequence_length_beyond_the_presets_context():
    random_run("long", GPT2.model_copy(update={"context": 8192}), byte_tokenizer())
    job = {"data": "corpus.txt", "init": "long", "overrides": {"train.sequence_length": 2048}}
    assert "x 2048 tokens" in lm.plan(**job)


@pytest.mark.slow
def test_an_escape_code_in_a_name_stays_text(run_here):
    write(f"{ESCAPE}.txt", prose(150))
    write(f"notes/{ESCAPE}.png", b"\x89PNG\0\0")
    sources = ("--data", f"{ESCAPE}.txt", "--data", "notes")
    printed = [
        *run_here("train", *as_arguments(QUICK), *sources, "--out", ESCAPE, "--devices", 1),
        *run_here("zeroshot", ESCAPE, "--demo", "--tasks", "lambada", "--limit", 2),
        *run_here("report", ESCAPE, "--out", f"{ESCAPE}.svg"),
    ]
    assert printed[::3] == [0, 0, 0]
    assert ESCAPE not in "".join(map(str, printed)) and "a\\x1b[2Jb" in printed[1]
    for path in ("results/demo/figure.svg", f"{ESCAPE}.svg"):
        ElementTree.parse(path)


def test_a_terminal_gets_escape_codes_as_text_and_a_pipe_gets_a_sample_exactly(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    show(ESCAPE, exact=True)
    assert capsys.readouterr().out == f"{ESCAPE}\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show(ESCAPE, exact=True)
    with pytest.raises(LookupError) as crash:
        run(lambda: codecs.lookup(ESCAPE))
    sys.excepthook(crash.type, crash.value, crash.tb)
    for said in (*capsys.readouterr(), warnings.formatwarning(ESCAPE, UserWarning, "a.py", 1)):
        assert "a\\x1b[2Jb" in said and ESCAPE not in said


def test_a_suggested_command_spells_a_name_so_that_a_shell_reads_it_back():
    name = f"{ESCAPE}'\\é $x"
    quoted = command_line("sample", name).split(" sample ")[-1].split("sample.py ")[-1]
    assert "\x1b" not in quoted
    assert subprocess.check_output(["bash", "-c", f"printf %s {quoted}"]).decode() == name


@pytest.mark.slow
def test_training_leaves_a_programs_own_logging_alone():
    call = f"lm.train(data='corpus.txt', overrides={QUICK | {'checkpoint.every': 1}})"
    program = f"import logging, lm; {call}; assert not logging.root.handlers"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
