"""What depends on names in the code, and must outlast a rename. 34ef3a0 computed these values."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from lm.data.shuffling import shuffled
from lm.evaluation.datasets import DEMO_FOLDER, load_benchmarks
from lm.evaluation.task import TaskOptions
from lm.evaluation.tasks import find_task
from lm.inference.engine import fingerprints
from lm.model.layers import Dropout
from lm.model.parameters import assemble, parameter_shapes
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.stored import load_tokenizer
from tests.helpers import BERT, GPT2, MODERN, ROOT, TRANSLATOR, XLNET, prepare, write, write_rows

RELEASED = ROOT / "tests/released"
MODELS = {"gpt2": GPT2, "modern": MODERN, "translator": TRANSLATOR, "bert": BERT, "xlnet": XLNET}
MODELS["classifier"] = BERT.model_copy(update={"labels": ("bad", "good")})


def waves(config):
    """Parameters that depend on no generator and on no order of names."""
    return {
        name: (np.arange(np.prod(shape)) * len(name) % 17 / 32 - 0.25).astype("f4").reshape(shape)
        for name, shape in parameter_shapes(config).items()
    }


def parameter_names():
    return {name: sorted(parameter_shapes(config.shallow())) for name, config in MODELS.items()}


def model_fingerprints():
    return {name: fingerprints(c, waves(c), byte_tokenizer()) for name, c in MODELS.items()}


def tokenizer_fingerprints():
    folders = ("02684ca/muon", "34ef3a0/xlnet", "34ef3a0/bert")
    tokenizers = [byte_tokenizer(), *(load_tokenizer(RELEASED / folder) for folder in folders)]
    return {tokenizer.kind: tokenizer.fingerprint for tokenizer in tokenizers}


def benchmark_fingerprints():
    write_rows("data/piqa/validation.jsonl", [{"goal": "g", "sol1": "a", "sol2": "b", "label": 1}])
    demos = ("coqa", "wmt14_fr_en", "cnn_dailymail", "nq_open", "lambada")
    folders = dict.fromkeys(demos, DEMO_FOLDER) | {"piqa": Path("data")}
    options, found = TaskOptions(None, False, True, None, 0), {}
    for name, folder in folders.items():
        [benchmark] = load_benchmarks([find_task(name)], options, folder, None)
        found[name] = benchmark.protocol["data_fingerprint"]
    return found


def shuffles():
    places = np.arange(5)
    return [shuffled(places, count, 7, places % 3).tolist() for count in (5, 1000, 10**12)]


def dropped(name):
    """Each place in each of two blocks draws its own noise, so another number moves this."""
    model, dropout = (
        assemble(MODELS[name], waves(MODELS[name])),
        Dropout(0.3, jax.random.key(0)[None]),
    )
    hidden = jax.jit(lambda model: model.transform(np.arange(4)[None], dropout=dropout))(model)
    return np.asarray(hidden)[-1, :8].tolist()


HASHES = (
    *(parameter_names, model_fingerprints, tokenizer_fingerprints),
    *(benchmark_fingerprints, shuffles),
)


def pinned(name):
    return json.loads((RELEASED / "34ef3a0/hashes.json").read_text())[name]


@pytest.mark.parametrize("compute", HASHES)
def test_it_is_what_the_release_computed(compute):
    assert compute() == pinned(compute.__name__)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.slow
def test_dropout_draws_the_same_noise_in_each_block(name):
    """The runs that test_released.py resumes have one block, and pin each objective's streams."""
    np.testing.assert_allclose(dropped(name), pinned("dropout")[name], atol=1e-4)


def test_a_stores_key_changes_only_on_purpose():
    """A new key makes every user tokenize again. It should come with a new `READER`."""
    store = prepare(
        write("a.txt", (RELEASED / "34ef3a0/corpus.txt").read_bytes()), split_on="home."
    )
    assert store.key == "d43bddc2af3091e9c461f661956626b0d05620a4a7e95fc72aa132c04495568d"
