"""What BERT and XLNet are shown and asked, and that no way of running a step changes it."""

from functools import cache, partial

import jax
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.data.batches import Batches
from lm.model.layers import NO_DROPOUT
from lm.model.masks import Mask
from lm.model.parameters import assemble, count_parameters
from lm.model.stack import StackRunner
from lm.model.streams import two_streams
from lm.objectives import OBJECTIVES, objective_of
from lm.objectives.settings import load_config
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.forward import TrainingForward
from tests.helpers import (
    BERT,
    MODERN,
    QUICK,
    XLNET,
    column,
    make_parallel,
    parallel_step,
    prepare,
    prose,
    random_parameters,
    random_run,
    saved,
    write,
)

END, MASK = 256, 257
MODELS = {
    "masked": BERT,
    "permutation": XLNET,
    "classify": XLNET.model_copy(update={"labels": ("a", "b", "c")}),
}
PRESETS = {"masked": "bert-small", "permutation": "xlnet-small"}
MESH = {"parallel.mode": "mesh"}


def config_of(objective, **settings):
    return Config(model=MODELS[objective]).changed({"train.objective": objective} | settings)


def batch_of(config, windows, seed=0):
    seeds = np.random.default_rng(seed).integers(2**63, size=len(windows), dtype=np.uint64)
    objective = OBJECTIVES[config.train.objective](config)
    return objective.make_batch([{"tokens": ids} for ids in windows], seeds, byte_tokenizer())


def test_fifteen_in_a_hundred_are_chosen_and_then_masked_replaced_or_kept():
    windows = np.random.default_rng(0).integers(256, size=(4000, 63))
    windows[:, ::5] = END
    batch = batch_of(config_of("masked"), windows)
    plain = np.pad(windows[:, 1:], ((0, 0), (1, 1)), constant_values=END)
    rows, places = batch["loss_mask"].nonzero()[0], batch["places"][batch["loss_mask"]]
    chosen = np.zeros(plain.shape, bool)
    chosen[rows, places] = True
    assert chosen.sum() == len(places) and not chosen[plain == END].any()
    assert chosen[plain != END].mean() == pytest.approx(0.15, abs=0.001)
    assert np.ptp(chosen.mean(axis=0)[plain[0] != END]) < 0.04  # No place is favoured.
    assert (batch["targets"][batch["loss_mask"]] == plain[rows, places]).all()
    assert (batch["inputs"][~chosen] == plain[~chosen]).all()
    shown, true = batch["inputs"][chosen], plain[chosen]
    replaced = shown[(shown != MASK) & (shown != true)]
    shares = [(shown == MASK).mean(), len(replaced) / len(shown), (shown == true).mean()]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.006)
    assert set(replaced) == set(range(256))


@pytest.mark.parametrize("objective", PRESETS)
def test_the_choice_is_fresh_each_epoch_and_depends_on_the_seed_and_step_alone(objective):
    config, store = config_of(objective), prepare(write("a.txt", prose(100)))
    dataset = objective_of(config).datasets(store).training
    make_batch = partial(OBJECTIVES[objective](config).make_batch, tokenizer=store.tokenizer)
    epochs = partial(Batches, dataset, make_batch, len(dataset))

    def choices(batch):
        return {tuple(places) for places in batch["places"]}

    first = epochs().for_step(1)
    assert not choices(first) & (
        choices(epochs().for_step(2)) | choices(epochs(seed=1).for_step(1))
    )
    for name, array in epochs().for_step(1, [1, 3]).items():  # as another host would read them
        np.testing.assert_array_equal(array, first[name][[1, 3]])


def test_berts_rows_hold_every_token_once():
    config, store = config_of("masked"), prepare(write("a.txt", prose(300)))
    held_out = objective_of(config).datasets(store).validation[0].dataset
    batch = batch_of(config, [held_out[n]["tokens"] for n in range(len(held_out))])
    used = batch["loss_mask"]
    batch["inputs"][used.nonzero()[0], batch["places"][used]] = batch["targets"][used]
    texts = [
        row[ids > 0][1:-1] for row, ids in zip(batch["inputs"], batch["segment_ids"], strict=True)
    ]
    np.testing.assert_array_equal(np.concatenate(texts), store.validation.read(1, 10**6))


@pytest.mark.parametrize("objective", PRESETS)
def test_a_short_row_is_blind_to_its_padding(objective):
    config = config_of(objective)
    batch, context = batch_of(config, [np.arange(40)]), make_parallel(config).context
    other = batch | {"inputs": np.where(np.arange(64) > 40, 99, batch["inputs"])}

    @jax.jit
    def loss(batch):
        forward = TrainingForward(context, random_parameters(config.model))
        return context.objective.summed_loss(forward, batch, NO_DROPOUT).total

    assert loss(batch) == loss(other) > 0


def test_every_target_of_xlnet_has_a_token_to_see():
    batch = batch_of(config_of("permutation"), [[5], [5, 6], [END, END], [END, 7]])
    assert batch["loss_mask"].sum(axis=1).tolist() == [0, 1, 0, 1]
    assert (batch["ranks"] == 0).any(axis=1).all()


@pytest.mark.parametrize(
    "model", [XLNET, MODERN.model_copy(update={"family": "permutation"})], ids=["xlnet", "rotary"]
)
def test_a_target_depends_on_all_before_it_in_the_order_and_on_nothing_else(model):
    config = Config(model=model).changed({"train.objective": "permutation", "model.context": 24})
    batch = batch_of(config.changed({"train.predicted_share": 0.3}), [np.arange(25)])
    places, ranks = batch["places"][0, batch["loss_mask"][0]], batch["ranks"][0]
    assert ranks[places].tolist() == list(range(1, len(places) + 1)) and len(places) > 5
    assert places.tolist() != sorted(places)
    # Row n has token n changed, and the last row has none changed.
    ids = np.where(np.eye(25, 24, dtype=bool), 200, batch["inputs"])

    @jax.jit
    def logits(decoder):
        both, positions, mask = two_streams(ids, np.tile(ranks, (25, 1)), np.tile(places, (25, 1)))
        return decoder.unembed(decoder.transform(both, mask, positions=positions))

    found = logits(assemble(model, random_parameters(model))).reshape(25, -1, 257)[:, 24:]
    depends = np.abs(found[:-1] - found[-1]).max(axis=-1) > 0
    np.testing.assert_array_equal(depends, ranks[:, None] < ranks[places])


@pytest.mark.parametrize("model", [BERT, XLNET, MODERN], ids=["bert", "xlnet", "causal"])
def test_the_last_block_gives_the_chosen_tokens_what_it_would_among_all(model):
    draw, decoder = np.random.default_rng(0), assemble(model, random_parameters(model))
    ids, at = draw.integers(256, size=(2, 20)), draw.integers(20, size=(2, 4))
    mask, types = Mask(model.is_causal, np.sort(ids % 3)), ids % 2
    transform = jax.jit(type(decoder).transform)
    everything = transform(decoder, ids, mask, token_types=types).reshape(2, 20, -1)
    last_only = partial(type(decoder).transform, run=StackRunner(output_positions=at))
    chosen = jax.jit(last_only)(decoder, ids, mask, token_types=types).reshape(2, 4, -1)
    np.testing.assert_allclose(chosen, np.take_along_axis(everything, at[..., None], 1), atol=1e-4)


@cache
def gradients(objective, devices=1, **settings):
    rows = {"train.row_examples": 2, "train.batch_size": 10} if objective == "classify" else {}
    plain = {"train.batch_size": 5, "model.dropout": 0.1, "optimizer.clip_norm": 0} | rows
    config, draw = config_of(objective, **plain | settings), np.random.default_rng(0)
    parallel = make_parallel(config, devices)
    texts = {"sizes": np.array([10, 14]), "read_at": np.array([9, 13]), "labels": np.array([0, 2])}
    examples = [
        texts | {"tokens": ids[: 24 if rows else size], "token_types": ids[:24] % 2}
        for ids, size in zip(draw.integers(256, size=(5, 63)), (63, 9, 40, 63, 2), strict=True)
    ]
    batch = parallel.context.objective.make_batch(
        examples, np.arange(5, dtype="u8"), byte_tokenizer()
    )
    batch = parallel.split(batch | {"example_index": np.arange(5, dtype="i4")})
    start = parallel.start(random_parameters(config.model))
    state, metrics, _ = parallel_step(parallel)(start, batch, 1)
    averages = parallel.fetch(state)["optimizer"]
    return {"loss": metrics.loss} | {n: v for n, v in averages.items() if n.startswith("mu.")}


@pytest.mark.slow
@pytest.mark.parametrize("objective", MODELS)
@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (2, {"train.microbatches": 2, "parallel.shard_optimizer": True}),
        (4, MESH | {"parallel.tensor": 2, "train.remat": True, "train.scan": True}),
    ],
    ids=["pmap", "mesh"],
)
def test_a_step_does_not_depend_on_how_it_is_divided(objective, devices, settings):
    found, expected = gradients(objective, devices, **settings), gradients(objective)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], atol=2e-6, rtol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS.values())
def test_a_run_on_a_mixture_resumes_exactly_and_can_be_reported_and_tuned(preset):
    sources = [write(f"{n}.txt", prose(2000, seed=n)) for n in range(2)]
    overrides = QUICK | {"data.weights": "1,3", "model.dropout": 0.1, "optimizer.warmup_steps": 1}
    for out, stop_at in (("whole", None), ("parts", 3), ("parts", None)):
        lm.train(preset, data=sources, out=out, overrides=overrides, stop_at=stop_at, devices=1)
    assert column("whole", "loss") == column("parts", "loss")
    jax.tree.map(np.testing.assert_array_equal, saved("whole"), saved("parts"))
    assert "Validation loss" in lm.report(["whole"], out="report.html").read_text()
    compiled = lm.plan(preset, data=sources, overrides=overrides, compile=True, devices=1).figures
    assert compiled["parameters"] == lm.load("whole").parameter_count

    short = {"train.steps": 1, "train.sequence_length": 16, "data.weights": "1,3"}
    lm.train(init="whole", data=sources, out="tuned", overrides=short, devices=1)
    assert lm.fill("tuned", "the [MASK]at", top_k=1)[0]["candidates"][0]["probability"] > 1 / 257


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("tiny", {"model.positions": "relative"}, "for masked and permutation models"),
        ("bert-small", {"train.isolate_documents": True}, "takes no train.isolate_documents"),
        ("bert-small", {"model.context": 3}, "sequences of 4 or more"),
        ("xlnet-small", {"log.sample_every": 5}, "for models that continue text"),
        ("xlnet-small", {"model.kv_heads": 2}, "take no model.kv_heads"),
        ("bert-small", {"data.column": "a", "data.label": "b"}, "lm train classify"),
        ("instruct", {"train.init": "bert"}, "writes no answers"),
        ("xlnet-small", {"train.init": "bert"}, "bert is a masked model"),
    ],
)
def test_settings_that_do_not_go_together(preset, settings, message):
    random_run("bert", BERT, byte_tokenizer())
    with pytest.raises(lm.UserError, match=message):
        lm.plan(preset, data=write("a.txt", prose(500)), overrides=settings)


def test_bert_base_has_berts_size():
    # Transformers' BertForMaskedLM at its defaults
    assert (
        count_parameters(load_config("bert-base", {"model.vocab_size": 30522}).model) == 109_514_298
    )
