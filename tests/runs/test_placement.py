"""A state goes from any layout to any other, and each device gets only its shard."""

from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.exchange.models import find_model
from lm.runs.folder import WHOLE_STATE, RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.state import named_state
from tests.helpers import GPT2, make_parallel, random_parameters, random_run, save_arrays

MODEL = GPT2.model_copy(update={"layers": 4})  # so that pmap shards a scan's averages by layer
LAYOUTS = {
    "one": (1, {}),
    "zero": (4, {"parallel.shard_optimizer": True}),
    "zero-scan": (4, {"parallel.shard_optimizer": True, "train.scan": True}),
    "mesh": (4, {"parallel.mode": "mesh", "parallel.tensor": 2}),
    "mesh-scan": (2, {"parallel.mode": "mesh", "train.scan": True}),
}


def parallel_for(name, model=MODEL):
    devices, settings = LAYOUTS[name]
    return make_parallel(Config(model=model).changed(settings), devices)


def assert_placed(parallel, state):
    for arrays in parallel.groups_of(state).values():
        for name, array in arrays.items():
            assert array.sharding == parallel.placement.wanted[name].sharding


@pytest.mark.slow
@pytest.mark.parametrize(
    "route",
    [("zero-scan", "mesh"), ("mesh", "zero-scan"), ("zero", "mesh-scan"), ("mesh-scan", "one")],
    ids="-to-".join,
)
def test_a_checkpoint_opens_under_any_layout_with_the_same_bits(route):
    first, second = map(parallel_for, route)
    random, shapes = np.random.default_rng(0), parallel_for("one").abstract_state.optimizer
    averages = {
        name: (9 * random.random(x.shape)).astype(x.dtype) if x.shape else np.array(7, x.dtype)
        for name, x in named_state(shapes).items()
    }
    expected = {"parameters": random_parameters(MODEL), "optimizer": averages}
    run = RunFolder(Path("run"))
    run.create(first.config, byte_tokenizer(), {})
    save_arrays(run, 1, first.groups_of(first.start(*expected.values())))
    np.testing.assert_equal(run.load_newest()[1], expected)
    state = second.state_of(run.load_newest(WHOLE_STATE, second.placement)[1])
    assert_placed(second, state)
    np.testing.assert_equal(second.fetch(state), expected)


@pytest.mark.parametrize("source", ["run", "exported"])
def test_init_loads_into_shards_and_cuts_the_positions(source):
    expected = random_run("run", MODEL, byte_tokenizer())
    if source == "exported":
        lm.export("run", source)
    parallel = parallel_for("mesh-scan", MODEL.model_copy(update={"context": 16}))
    state = parallel.state_of({"parameters": find_model(source).read(parallel.placement)[1]})
    assert_placed(parallel, state)
    expected["positions.embedding"] = expected["positions.embedding"][:16]
    np.testing.assert_equal(parallel.fetch(state)["parameters"], expected)


def test_a_shard_keeps_no_hold_on_the_array_that_it_was_cut_from():
    placement, memory = parallel_for("one").placement, np.ones(32 * 32 + 16, "float32")
    start = -memory.ctypes.data % 64 // 4  # aligned, so that a CPU could take it as it is
    whole = memory[start:][: 32 * 32].reshape(32, 32)
    placed = placement.place("blocks.0.attention.query.kernel", whole)
    assert not np.shares_memory(whole, np.asarray(placed))
