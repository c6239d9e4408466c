"""Which masks reach cuDNN as a matrix, and what that costs on this version of JAX."""

import re

import jax
import numpy as np
import pytest

from lm.config.schema import Config
from lm.model.kernels import cudnn
from lm.model.layers import NO_DROPOUT
from lm.model.masks import Mask
from lm.model.similarity import scaled_dot
from lm.objectives.settings import load_config
from lm.planning.layout import choose_layout
from lm.planning.memory import memory_needed
from lm.runtime.devices import chip_memory, stand_in_devices
from lm.runtime.hardware import find_hardware
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.compilation import compilers
from lm.training.forward import TrainingForward
from tests.helpers import BERT, make_parallel, random_parameters

H100 = find_hardware("h100x1")


@pytest.mark.parametrize("only_padding", [False, True])
def test_we_know_when_cudnn_gets_a_matrix_and_computes_its_gradient(monkeypatch, only_padding):
    from jax._src.cudnn import fused_attention_stablehlo as library

    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(library, "check_compute_capability", lambda _: True)

    def total(heads, ids):
        mask = Mask(segment_ids=ids, only_padding=only_padding)
        return cudnn.attend(heads, heads, heads, mask, NO_DROPOUT, scaled_dot).sum()

    shapes = jax.ShapeDtypeStruct((2, 4, 96, 8), "bfloat16"), jax.ShapeDtypeStruct((2, 96), "i4")
    text = jax.jit(jax.grad(total)).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    [(given, results)] = re.findall(r"SoftmaxBackward.* : \((.*)\) -> \((.*)\)", text)
    assert ("96x96" in given) != only_padding
    assert ("96x96" in results) == (cudnn.COMPUTES_MASK_GRADIENT and not only_padding)


@pytest.mark.slow
def test_berts_lengths_give_the_masks_loss_and_gradients(monkeypatch):
    attention = jax.nn.dot_product_attention

    def on_a_cpu(*heads, mask, **options):
        assert mask is None and options["key_value_seq_lengths"] is not None
        return attention(*heads, **options | {"implementation": "xla"})

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_a_cpu)
    config = Config(model=BERT).changed({"train.objective": "masked", "train.precision": "float32"})
    windows = [{"tokens": np.arange(size)} for size in (63, 40, 2)]  # The first fills its row.
    seeds, objective = np.arange(3, dtype="u8"), make_parallel(config).context.objective
    batch = objective.make_batch(windows, seeds, byte_tokenizer())
    batch = jax.tree.map(lambda x: np.pad(x, ((0, 1), (0, 0))), batch)  # and a row of only padding

    def run(kernel):
        def loss(parameters):
            model = TrainingForward(make_parallel(config, attention=kernel).context, parameters)
            return objective.summed_loss(model, batch, NO_DROPOUT).total

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(random_parameters(config.model)))

    for found, expected in zip(run("cudnn"), run("plain"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("preset", "settings", "has_matrix"),
    [
        ("gpt2-124m", {"train.isolate_documents": True}, True),
        ("gpt2-124m", {}, False),
        ("bert-base", {}, False),
    ],
)
def test_the_plan_counts_the_masks_gradient(monkeypatch, preset, settings, has_matrix):
    shape = {"model.layers": 1, "model.context": 8192, "model.vocab_size": 512}
    config = load_config(preset, settings | shape | {"train.batch_size": 2})
    answer = {"bytes": 0, "mask_gradient": False}  # from a compiler on a newer JAX
    monkeypatch.setattr(compilers, "_run", lambda *_: answer)

    cards = stand_in_devices(H100.hosts, H100.devices_per_host, H100)

    def plan(is_old):
        monkeypatch.setattr(cudnn, "COMPUTES_MASK_GRADIENT", is_old)
        layout = choose_layout(config, cards, chip_memory(H100.chip), 512)
        assert layout.attention == "cudnn"
        assert ("mask's gradient" in layout.attention_reason) == (is_old and has_matrix)
        counted, _ = compilers.compile_for(H100, config, layout, keep_hlo=False)
        return np.array([memory_needed(config, layout), counted])

    stored = 2 * (12 + 1) * 8192**2 * 2 if has_matrix else 0
    assert plan(is_old=True) - plan(is_old=False) == pytest.approx([stored] * 2, rel=0.15)
