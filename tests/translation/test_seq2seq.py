"""From files of pairs to batches, losses and runs."""

from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.data.batches import Batches
from lm.data.prepare import prepare_corpus
from lm.model.parameters import count_parameters
from lm.objectives import objective_of
from lm.objectives.seq2seq import Seq2Seq
from lm.objectives.settings import load_config
from lm.runs.folder import RunFolder
from tests import reference
from tests.helpers import (
    MODERN,
    QUICK_PAIRS,
    TRANSLATOR,
    column,
    make_parallel,
    parallel_step,
    random_parameters,
    saved,
    write,
    write_pairs,
    write_rows,
)

END = 256
MODELS = {
    "2017": TRANSLATOR.model_copy(update={"layers": 1, "encoder_layers": 2}),
    "modern": MODERN.model_copy(update={"encoder_layers": 1, "head_bias": True, "start_id": 3}),
}
MESH = {"parallel.mode": "mesh"}


def config_of(model="2017", **settings):
    plain = {"train.objective": "seq2seq", "train.batch_size": 5, "data.tokenizer": "bytes"}
    return Config(model=MODELS[model]).changed(plain | settings)


def batches_of(config):
    store = prepare_corpus(objective_of(config).example_format)
    make = partial(Seq2Seq(config).make_batch, tokenizer=store.tokenizer)
    return Batches(objective_of(config).datasets(store).training, make, config.train.batch_size)


def pairs_in(batch):
    """Without their end tokens."""
    for row, scored in enumerate(batch["loss_mask"]):
        for n in np.unique(batch["segment_ids"][row][scored]):
            *source, end = batch["source"][row][batch["source_segment_ids"][row] == n].tolist()
            *target, stop = batch["targets"][row][
                scored & (batch["segment_ids"][row] == n)
            ].tolist()
            assert end == stop == END
            yield bytes(source).decode(), bytes(target).decode()


def stored(**settings):
    """The pairs that are trained on, with one other held out."""
    held_out = write("held.fr", "zut"), write("held.en", "drat")
    config = config_of(**{"data.val_pairs": tuple(map(str, held_out))} | settings)
    return sorted(pair for batch in batches_of(config).in_order(999) for pair in pairs_in(batch))


def read(fr, en, **settings):
    return stored(**{"data.pairs": (str(write("a.fr", fr)), str(write("a.en", en)))} | settings)


def test_an_epoch_has_each_pair_once_with_little_padding():
    names = write_pairs(500)
    lines = [Path(name).read_text("utf-8").splitlines() for name in names]
    assert stored(**{"data.pairs": names}) == sorted(zip(*lines, strict=True))
    batch = batches_of(config_of(**{"data.pairs": names, "train.batch_size": 50})).for_step(1)
    assert (batch["source_segment_ids"] > 0).mean() > 0.9


CLEAN = [("deux chats", "two cats"), ("un été", "a summer")]


@pytest.mark.parametrize(
    "french",
    [
        "un été\ndeux chats",
        "un été\r\ndeux chats\r\n\r\n",
        "un été\rdeux chats\r",
        "un été\r\r\ndeux chats\r\r\n",
        "\ufeff un été \t\ndeux chats \n",
        "un\rété\ndeux chats\n",
        "un été\ndeux chats\n".encode("utf-16"),
        "un été\ndeux chats\n".encode("cp1252"),
    ],
    ids=repr,
)
def test_a_file_as_people_save_it_gives_the_same_pairs(french):
    assert read(french, "a summer\ntwo cats\n") == CLEAN


def test_no_character_within_a_line_shifts_the_pairs():
    found = read("a\rb\nc\u2028d\x85e\x0cf\ng\n", "1\n2\n3\r4\n")
    assert found == [("a b", "1"), ("c\u2028d\x85e\x0cf", "2"), ("g", "3 4")]


@pytest.mark.parametrize(
    ("french", "english", "message"),
    [
        ("a\nb\nc\n", "1\n2\n", r"a.fr has 3 lines and a.en has 2.*Line 3 of a.fr is the first"),
        ("a\n\nb\nc\n", "1\n2\n3\n", r"Line 2 of a.en is the first with no partner"),
        ("a\n \nc\n", "1\n2\n3\n", r"\.fr, line 2: it is blank, but that of \S+en is not"),
        ("a\nb\nc\n", "1\n\n3\n", r"\.en, line 2: it is blank, but that of \S+fr is not"),
    ],
)
def test_a_line_with_no_partner_is_named(french, english, message):
    with pytest.raises(lm.UserError, match=message):
        read(french, english)


def test_a_pair_that_is_skipped_or_too_long_takes_both_its_lines(capsys):
    french, english = f"a\n\n{'é' * 32}\n{'c' * 63}\n\nd\n", f"1\n2\n3\n{'4' * 63}\n\n5\n"
    found = read(french, english, **{"data.skip_broken": True})
    assert found == [("a", "1"), ("c" * 63, "4" * 63), ("d", "5")]
    config = config_of(**{"data.pairs": ("a.fr", "a.en"), "data.skip_broken": True})
    assert (
        "line 3, with 65"
        in objective_of(config)
        .datasets(prepare_corpus(objective_of(config).example_format))
        .notes[1]
    )


def test_a_table_gives_the_same_pairs_and_no_warning(capsys):
    write("a.csv", "fr,en\nun été ,a summer\ndeux chats, two cats\n")
    settings = {"data.sources": "a.csv", "data.prompt": "{fr}", "data.answer": "{en}"}
    settings |= {"data.val": "b.csv", "data.val_pairs": None}
    write("b.csv", "fr,en\nzut,drat\n")
    assert stored(**settings) == CLEAN and "Warning" not in capsys.readouterr().err
    write_rows("a.jsonl", [{"source": source, "target": target} for source, target in CLEAN])
    assert stored(**{"data.sources": "a.jsonl"}) == CLEAN
    tagged = stored(**{"data.sources": "a.jsonl", "data.prompt": "en: {source}"})
    assert tagged == [(f"en: {source}", target) for source, target in CLEAN]


def one_step(model="2017", devices=1, **settings):
    """The batch, the loss and the gradients, of which Adam's first average is a tenth."""
    plain = {"data.pairs": write_pairs(40), "optimizer.clip_norm": 0, "model.dropout": 0.1}
    config = config_of(model, **plain | {"train.label_smoothing": 0.1} | settings)
    parallel, batch = make_parallel(config, devices), batches_of(config).for_step(1)
    start = parallel.start(random_parameters(config.model))
    state, metrics, _ = parallel_step(parallel)(start, parallel.split(batch), 1)
    averages = parallel.fetch(state)["optimizer"]
    gradients = {name[3:]: 10 * mu for name, mu in averages.items() if name.startswith("mu.")}
    return batch, float(metrics.loss), gradients


alone = cache(one_step)


@pytest.mark.parametrize("name", MODELS)
def test_packed_pairs_have_the_loss_and_the_slope_of_each_alone(name):
    batch, loss, gradients = one_step(name, **{"model.dropout": 0, "train.label_smoothing": 0})
    model, parameters = MODELS[name], random_parameters(MODELS[name])

    def mean_loss(parameters):
        pairs = [[[*text.encode(), END] for text in pair] for pair in pairs_in(batch)]
        start = model.start_id or END
        each = [reference.logprobs(model, parameters, [start, *t], s) for s, t in pairs]
        return -np.concatenate(each).mean()

    assert loss == pytest.approx(mean_loss(parameters), abs=1e-4)
    direction = jax.tree.map(np.float64, random_parameters(model, seed=1))
    ahead, behind = (
        mean_loss({n: p + h * direction[n] for n, p in parameters.items()}) for h in (1e-7, -1e-7)
    )
    slope = sum((gradients[name] * direction[name]).sum() for name in parameters)
    assert slope == pytest.approx((ahead - behind) / 2e-7, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "devices", "settings"),
    [
        ("2017", 4, {"parallel.shard_optimizer": True}),
        ("2017", 1, {"train.microbatches": 2, "train.remat": True, "train.scan": True}),
        ("2017", 4, MESH | {"parallel.tensor": 2}),
        ("modern", 2, MESH | {"train.scan": True}),
    ],
)
def test_every_layout_gives_one_devices_gradients(model, devices, settings):
    (_, loss, gradients), (_, expected, plain) = one_step(model, devices, **settings), alone(model)
    assert loss == pytest.approx(expected, abs=1e-5)
    for name, gradient in plain.items():
        np.testing.assert_allclose(gradients[name], gradient, atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.slow
def test_attention_has_a_dropout_of_its_own():
    rates = [(0, 0), (0, 0.1), (0.1, 0), (0.1, 0.1)]
    losses = [one_step(**{"model.dropout": a, "model.attention_dropout": b})[1] for a, b in rates]
    assert len(set(losses)) == 4 and losses[-1] == alone("2017")[1]


def train(out, preset="translator", stop_at=None, init=None, **settings):
    overrides = {"data.pairs": ("train.fr", "train.en")} | settings
    overrides = overrides if init else QUICK_PAIRS | overrides
    return lm.train(preset, out=out, init=init, overrides=overrides, stop_at=stop_at, devices=1)


@pytest.mark.slow
def test_a_run_resumes_to_the_same_bits_and_branches():
    write_pairs(60)
    for out, stop_at in (("whole", None), ("parts", 2), ("parts", None)):
        train(out, "transformer-base", stop_at)
    lm.train(branch="parts/checkpoints/2", out="branch", devices=1)
    for other in ("parts", "branch"):
        jax.tree.map(np.testing.assert_array_equal, saved(other), saved("whole"))
    with pytest.raises(lm.UserError, match=r"label_smoothing was 0.1"):
        train("parts", "transformer-base", **{"train.label_smoothing": 0})


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_translator_is_fine_tuned_as_one(translator, rank):
    write_pairs(60, seed=1)
    settings = {"train.steps": 6, "lora.rank": rank, "train.scan": bool(rank)}
    run = train("tuned", None, init=translator, **settings)
    assert RunFolder(run.path).config().train.objective == "seq2seq"
    assert column("tuned", "loss")[0] < 1 and run.load().generate("un chat") == "CAT A"
    assert lm.score("tuned")["loss"] == pytest.approx(run.val_loss, abs=1e-4)
    assert any("encoder.blocks.0" in name for name in saved("tuned")[1]["optimizer"])


def test_what_cannot_be_trained_is_refused(trained_run):
    write_pairs(20)
    with pytest.raises(lm.UserError, match=r"a causal model.*instruct"):
        train("run", init=trained_run)
    with pytest.raises(lm.UserError, match="causal trains no encoder"):
        train("run", **{"train.objective": "causal"})
    with pytest.raises(lm.UserError, match="needs pairs"):
        lm.train("translator")
    for command in (lm.train, lm.plan):
        for data in (write("a.txt", "some prose"), ["train.fr", "train.en"]):
            with pytest.raises(lm.UserError, match="give --pairs SOURCES TARGETS"):
                command("translator", data=data)
        with pytest.raises(lm.UserError, match="a header that names source and target"):
            command("translator", data=write("a.tsv", "un\tone\ndeux\ttwo\n"))


def test_the_objective_alone_gives_any_preset_an_encoder():
    model = load_config("tiny", {"train.objective": "seq2seq", "model.layers": 2}).model
    assert (model.encoder_layers, model.positions) == (2, "rotary")


def test_a_plan_counts_epochs_on_one_side():
    settings = {"data.pairs": write_pairs(2000), "data.tokenizer": "bytes", "train.epochs": 2}
    config = load_config("translator", settings)
    rows = len(
        objective_of(config).datasets(prepare_corpus(objective_of(config).example_format)).training
    )
    planned = lm.plan("translator", overrides=settings).figures["tokens"]
    assert planned == pytest.approx(2 * rows * config.sequence_length, rel=0.3)


def test_the_base_preset_has_the_papers_shape():
    config = load_config("transformer-base", {"model.vocab_size": 37_000})
    attention, feed_forward, norm = 4 * 513 * 512, 2 * 512 * 2048 + 2048 + 512, 2 * 512
    expected = 37_000 * 512 + 18 * (attention + norm) + 12 * (feed_forward + norm)
    assert count_parameters(config.model) == expected
    plan = lm.plan("transformer-base", overrides={"data.pairs": write_pairs(20)}, hardware="h100x8")
    assert plan.figures["attention"] == "cudnn" and "6 in the encoder" in plan


@pytest.mark.slow
def test_long_sentences_get_longer_rows_and_the_run_resumes(capsys):
    write("train.fr", "".join(f"{'un ' * n}chat\n" for n in range(1, 41)))
    write("train.en", "cat\n" * 40)
    overrides = {key: v for key, v in QUICK_PAIRS.items() if key.startswith(("model.", "data."))}
    overrides |= {"model.context": 256, "data.pairs": ("train.fr", "train.en"), "train.steps": 4}
    for stop_at in (2, None):
        run = lm.train("translator", out="run", overrides=overrides, stop_at=stop_at, devices=1)
    config, preset = RunFolder(run.path).config(), load_config("translator")
    assert (run.step, config.sequence_length) == (
        4,
        128,
    ) and "left out" not in capsys.readouterr().err
    assert config.tokens_per_step == preset.tokens_per_step
