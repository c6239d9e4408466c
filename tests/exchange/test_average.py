"""`lm export --average`, against NumPy's mean of the same checkpoints."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.exchange.models import find_average, find_model
from lm.model.stacking import stack_layers
from lm.runs.folder import RunFolder
from lm.runs.record import Best
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import GPT2, prose, random_parameters, random_run, save_arrays, write, write_rows

STEPS = (10, 20, 30, 40)


def make_run(name, steps):
    """Each step's weights come from its number. Those of step 20 are saved from a scan."""
    run = RunFolder(Path(name))
    run.create(Config(model=GPT2).changed({"checkpoint.every": 10}), byte_tokenizer(), {})
    for step in steps:
        weights = random_parameters(GPT2, step)
        save_arrays(run, step, {"parameters": stack_layers(weights) if step == 20 else weights}, 9)
    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("average") / "run", STEPS)


@pytest.fixture
def run(original):
    return RunFolder(shutil.copytree(original.path, Path("run")))


def assert_is_mean(found, each):
    assert found.keys() == each[0].keys()
    for name, array in found.items():
        expected = np.mean([weights[name] for weights in each], axis=0, dtype=np.float64)
        np.testing.assert_allclose(array, expected, atol=1e-6, rtol=0, err_msg=name)
        assert array.dtype == np.float32


def assert_is_mean_of_steps(model, *steps):
    assert_is_mean(model.read_parameters(), [random_parameters(GPT2, step) for step in steps])


@pytest.mark.slow
def test_a_folder_has_the_mean_and_its_card_has_no_checkpoints_loss(run, run_here):
    write_rows(run.metrics, [{"step": 40, "val_loss": 1.2345}])
    status, _, err = run_here("export", "run", "mean", "--average", 3)
    assert status == 0 and "steps 20, 30, 40." in err and "Warning" not in err
    assert_is_mean_of_steps(find_model("mean"), 20, 30, 40)
    card = Path("mean/README.md").read_text("utf-8")
    assert "at steps 20, 30, 40" in card and "1.2345" not in card
    assert "1.2345" in (lm.export("run", "last", average=1) / "README.md").read_text("utf-8")

    write_rows("data/lambada/test.jsonl", [{"text": "the cat sat"}])
    lm.evaluate("run", "lambada", data_dir="data", out="results")
    with pytest.raises(lm.UserError, match="no scores of these weights"):
        lm.export("run", "scored", average=3, results="results")


def test_a_gguf_file_has_the_mean(run):
    tensors = gguf.GGUFReader(lm.export("run", "mean.gguf", average=2)).tensors
    [found] = [each.data for each in tensors if each.name == "blk.1.attn_norm.weight"]
    each = [random_parameters(GPT2, step)["blocks.1.attention_norm.scale"] for step in (30, 40)]
    np.testing.assert_allclose(found, np.mean(each, axis=0), atol=1e-6)


def test_it_ends_at_a_named_checkpoint_or_after_early_stopping_at_the_best(run):
    assert_is_mean_of_steps(find_average("run/checkpoints/30", 3), 10, 20, 30)
    run.mark_best(Best(step=20, val_loss=1.0))
    assert find_average("run", 2).averaged == (30, 40)
    run.mark_best(Best(step=20, val_loss=1.0, stopped_at=40))
    assert find_average("run", 2).averaged == (10, 20)
    with pytest.raises(lm.UserError, match=r"2 checkpoints up to step 20, its best.*keep=all"):
        find_average("run", 3)


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [
        ("run", 5, r"4 checkpoints up to step 40\. .*checkpoint\.keep=5"),
        ("run", 0, "at least 1"),
        ("gpt2", 2, "takes a run"),
    ],
)
def test_what_cannot_be_averaged_is_refused(run, name, count, message):
    with pytest.raises(lm.UserError, match=message):
        lm.export(name, "out", average=count)
    assert not Path("out").exists()


def test_a_foreign_checkpoint_is_left_out_and_the_gap_is_told(run, capsys):
    shutil.rmtree(run.checkpoint(30))
    shutil.move(make_run("other", [30]).checkpoint(30), run.checkpoint(30))
    assert_is_mean_of_steps(find_average("run", 2), 20, 40)
    err = capsys.readouterr().err
    assert "30 is foreign" in err and "20 steps apart" in err


def test_a_checkpoint_that_is_damaged_or_pruned_meanwhile_stops_it(run):
    model = find_average("run", 3)
    files = [path for path in (run.checkpoint(30) / "parameters").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    with pytest.raises(lm.UserError, match=r"30 is damaged .* Move it away"):
        model.read_parameters()
    shutil.rmtree(run.checkpoint(20))
    with pytest.raises(lm.UserError, match="20 was pruned"):
        model.read_parameters()


@pytest.mark.slow
def test_lora_gets_the_mean_of_its_merged_models():
    base = random_run("base", GPT2, byte_tokenizer())
    settings = {"lora.rank": 2, "lora.tokens": "32", "lora.targets": "query,down"}
    settings |= {"train.steps": 3, "train.sequence_length": 16, "optimizer.warmup_steps": 0}
    settings |= {"optimizer.learning_rate": 0.01, "checkpoint.every": 1, "checkpoint.keep": 3}
    lm.train(init="base", data=write("a.txt", prose(300)), out="run", overrides=settings, devices=1)
    found = find_average("run", 3).read_parameters()
    assert_is_mean(found, [find_model(f"run/checkpoints/{n}").read_parameters() for n in (1, 2, 3)])
    frozen = "blocks.0.attention.key.kernel"
    np.testing.assert_array_equal(found[frozen], base[frozen])
