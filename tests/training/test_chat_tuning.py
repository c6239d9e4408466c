"""From a pretrained run to a chat model: tokens for turns, a longer context, and text mixed in."""

import os
import shutil
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.cli.after_training import conclude
from lm.data.batches import Batches
from lm.errors import UserError
from lm.exchange.models import find_model
from lm.exchange.new_tokens import with_new_tokens
from lm.model.parameters import parameter_shapes
from lm.objectives import objective_of
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from lm.tokenizer.build import train_bpe
from lm.tokenizer.chat import encode_chat
from lm.tokenizer.stored import load_tokenizer
from lm.tokenizer.turns import with_turn_tokens, without_turn_tokens
from lm.training.setup.corpus import corpus_for
from lm.training.setup.fitting import fit_to_store
from lm.training.setup.lineage import lineage_of, tokens_of
from lm.training.setup.resolve import resolve_run
from tests import reference
from tests.helpers import (
    GPT2,
    MODERN,
    column,
    ids_of,
    prepare,
    prose,
    random_parameters,
    random_run,
    saved,
    write,
    write_rows,
)
from tests.tokenizer.test_huggingface import family

SYSTEM, USER, ASSISTANT, TOOL, END = range(257, 262)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def chats(path="chats.jsonl", longest=0):
    rows = [chat(f"{n}?", "Yes" + "!" * longest * (n == 7)) for n in range(60)]
    return write_rows(path, [{"messages": row} for row in rows])


def fitted(init, data, preset=None, **overrides):
    """The settings, the store and the datasets of a new run."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    launch = resolve_run(preset, data, None, init, overrides)
    store = corpus_for(launch, lambda: None)
    config, datasets, _ = fit_to_store(launch, store)
    return config, store, datasets


# Tokens for turns

TOKENIZERS = {
    "bytes": byte_tokenizer,
    "char": lambda: character_tokenizer(["a cat<|end>"]),
    "bpe": lambda: train_bpe([prose(200)], 280),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_each_role_is_one_token_that_no_message_can_spell(kind):
    plain = TOKENIZERS[kind]()
    with_turn_tokens(plain).save(Path())
    tokenizer, first = load_tokenizer(Path()), plain.vocab_size
    ids = encode_chat(tokenizer, chat("a<|end|>", "cat"))
    user, assistant, end = first + 1, first + 2, first + 4
    question, answer = plain.encode("a<|end|>"), plain.encode("cat")
    assert ids == [user, *question, end, assistant, *answer, end, assistant]
    assert tokenizer.eos == end and tokenizer.end_ids == {end, plain.end_of_text}
    assert without_turn_tokens(tokenizer) == plain and with_turn_tokens(tokenizer) is tokenizer


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_an_export_gives_the_tokenizer_back(kind):
    tokenizer = with_turn_tokens(TOKENIZERS[kind]())
    random_run("run", MODERN.model_copy(update={"vocab_size": tokenizer.vocab_size}), tokenizer)
    copy = find_model(lm.export("run", "exported")).tokenizer
    assert (copy, copy.eos, copy.kind) == (tokenizer, tokenizer.eos, kind)
    assert copy.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("name", ["llama", "llama2", "unigram"])
def test_an_imported_vocabulary_gains_them_too(name):
    _, plain = family(name)
    tokenizer, first = with_turn_tokens(plain), plain.vocab_size
    messages = chat("the <|end|> cat", "")[:1]
    ids = encode_chat(tokenizer, messages)
    assert [i for i in ids if i >= first] == [first + 1, first + 4, first + 2]
    assert ids[: len(plain.prefix)] == list(plain.prefix)
    assert without_turn_tokens(tokenizer) == plain
    random_run("run", MODERN.model_copy(update={"vocab_size": first + 5}), tokenizer)
    assert encode_chat(find_model(lm.export("run", "out")).tokenizer, messages) == ids


@pytest.mark.parametrize("rows", [257, 259, 300])
@pytest.mark.parametrize("is_tied", [False, True])
def test_new_rows_leave_the_model_as_it_was_and_let_it_stop(is_tied, rows):
    shape = {"tied_head": is_tied, "vocab_size": rows, "value_embeddings": True, "head_bias": True}
    before = MODERN.model_copy(update=shape)
    after = before.model_copy(update={"vocab_size": max(rows, 262)})
    old, plain = random_parameters(before), byte_tokenizer()
    new = with_new_tokens(old, after, plain, with_turn_tokens(plain))
    assert {name: value.shape for name, value in new.items()} == parameter_shapes(after)

    was = reference.logits(before, old, [*b"cat", 256])[:, :257]
    now = reference.logits(after, new, [*b"cat", END])
    np.testing.assert_allclose(now[:, :257], was, atol=1e-9)
    np.testing.assert_allclose(now[:, END], was[:, 256], atol=1e-9)
    np.testing.assert_allclose(now[:, USER], was.mean(axis=1), atol=1e-5)
    values = new["values.embedding"]
    assert np.abs(values[USER] - values[ASSISTANT]).mean() > values[:257].std() / 2


def test_who_gains_tokens(trained_run):
    config, store, _ = fitted(trained_run, chats())
    assert config.model.vocab_size == store.tokenizer.vocab_size == 262
    assert config.optimizer.fast_tokens == (USER, ASSISTANT, END)
    [shown] = lm.inspect("chats.jsonl", answers_only=True, tokenizer=str(trained_run), limit=1)
    assert shown["text"] == "<|user|>1?<|end|><|assistant|>Yes<|end|>"

    of_the_run = prepare(
        "chats.jsonl", out=Path("a"), answers_only=True, tokenizer=str(trained_run)
    )
    assert fitted(trained_run, of_the_run.folder)[0].model.vocab_size == 262
    plain = prepare("chats.jsonl", out=Path("b"), answers_only=True)
    templates = {"data__prompt": "{q}=", "data__answer": "{a}"}
    table = write_rows("t.jsonl", [{"q": n, "a": "y"} for n in range(20)])
    for config, *_ in (
        fitted(trained_run, plain.folder),
        fitted(trained_run, table, **templates),
        fitted(trained_run, "chats.jsonl", lora__rank=2, lora__tokens=""),
        fitted(lm.export(trained_run, "exported"), "chats.jsonl"),
    ):
        assert config.model.vocab_size == 257


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"lora.rank": 4}])
def test_it_learns_the_tokens_and_stops(lora, capsys):
    shape = MODERN.model_copy(update={"value_embeddings": True, "vocab_size": 259})
    base, plain = random_run("base", shape, byte_tokenizer()), byte_tokenizer()
    settings = lora | {"optimizer.learning_rate": 3e-3, "train.steps": 150}
    run = lm.train(init="base", data=chats(), overrides=settings, devices=1)
    question, loaded = chat("77?", "")[:1], run.load()
    assert loaded.generate(question, temperature=0) == "Yes"
    samples = loaded.sample(question, num_samples=100, max_tokens=20, seed=0)
    assert sum(sample.finish_reason == "end_of_text" for sample in samples) >= 95
    assert lm.score(run.path)["loss"] == pytest.approx(run.val_loss, abs=1e-4)
    conclude(run)
    advice = capsys.readouterr().out
    assert "sample runs/instruct-chats --chat\n" in advice and "serve runs/instruct-chats" in advice

    model = find_model(run.path)
    first = with_new_tokens(base, model.config, plain, model.tokenizer)
    last = model.read_parameters()
    for table in ("tokens.embedding", "head.embedding", "values.embedding"):
        moved = np.abs(last[table] - first[table]).max(axis=1)
        assert moved[[USER, ASSISTANT, END]].min() > 0.01
        assert not lora or not moved[:257].any()


# A longer context


def test_a_rotary_context_grows_to_hold_the_examples(trained_run):
    data = chats(longest=150)
    config, _, datasets = fitted(trained_run, data)
    assert (config.model.context, config.sequence_length) == (192, 192)
    assert not datasets.training.too_long and not datasets.validation[0].dataset.too_long
    assert "Context: it grows from 64 to 192 tokens" in lm.plan(init=trained_run, data=data)
    assert fitted(trained_run, chats("short.jsonl"))[0].model.context == 64
    assert fitted(trained_run, data, model__context=100)[0].model.context == 100
    assert fitted(trained_run, data, train__sequence_length=300)[0].model.context == 300


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"context": 256}, (256, 1, None)),
        ({"context": 256, "rope_theta": 5e4}, (256, 1, None)),
        ({"context": 256, "rope_scaling": "linear"}, (256, 4, None)),
        ({"context": 160, "rope_scaling": "yarn"}, (160, 2.5, 64)),
        ({"rope_factor": 2, "rope_scaling": "llama3"}, (128, 2, 64)),
    ],
)
def test_a_longer_context_and_its_scaling_imply_each_other(trained_run, asked, expected):
    asked = {f"model.{key}": value for key, value in asked.items()}
    file = write("mine.toml", "".join(f"{key} = {value!r}\n" for key, value in asked.items()))
    for preset, overrides in ((None, asked), (file, {})):
        config = resolve_run(preset, write("a.txt", "prose"), None, trained_run, overrides).config
        model = config.model
        assert (model.context, model.rope_factor, model.rope_original_context) == expected
        assert config.sequence_length == model.context


@pytest.mark.slow
def test_a_run_with_a_longer_context_resumes_exactly(trained_run):
    settings = {"model.context": 96, "model.rope_scaling": "linear", "train.steps": 4}
    data = write("a.txt", prose(900, seed=4))
    train = partial(lm.train, init=trained_run, data=data, overrides=settings, devices=1)
    train(out="whole")
    train(stop_at=2)
    run = train()
    jax.tree.map(np.testing.assert_array_equal, saved(run.path), saved("whole"))
    assert run.load().context == RunFolder(run.path).config().sequence_length == 96
    with pytest.raises(UserError, match=r"model\.context was 96 and is now 128"):
        train(overrides=settings | {"model.context": 128})


def test_a_scaled_context_that_grows_keeps_its_scaling():
    shape = MODERN.model_copy(update={"rope_scaling": "linear", "rope_factor": 4})
    random_run("base", shape, byte_tokenizer())
    plan = lm.plan(init="base", data=write("a.txt", prose(900)), overrides={"model.context": 96})
    assert "with the linear scaling by 4 that it already had" in plan


def test_a_context_that_cannot_grow_is_refused_with_the_cause(trained_run):
    random_run("base", GPT2, byte_tokenizer())
    plan = partial(lm.plan, init="base", data=write("a.txt", prose(200)))
    with pytest.raises(UserError, match=r"only under rotary positions.*learned, for 64 tokens"):
        plan(overrides={"model.context": 128})
    with pytest.raises(UserError, match=r"is for rotary positions, and base has .*learned"):
        plan(overrides={"model.context": 128, "model.rope_scaling": "yarn"})
    long = write_rows("a.jsonl", [{"messages": chat(f"{n}?", "y" * 99)} for n in range(20)])
    with pytest.raises(UserError, match=r"cannot grow under model\.positions=learned"):
        plan(data=long)
    with pytest.raises(UserError, match=r"Give a longer model\.context"):
        plan(init=trained_run, overrides={"model.rope_scaling": "yarn"})


# Plain text beside the chats


def test_text_is_mixed_in_by_weight_and_keeps_the_base_runs_split(trained_run):
    text = trained_run.with_name("corpus.txt")
    config, store, datasets = fitted(trained_run, [text, chats()], data__weights="1,4")
    base = tokens_of(RunFolder(trained_run))
    assert ids_of(store.text.validation) == ids_of(base.validation)
    assert ids_of(store.text.train) == ids_of(base.train)
    assert [each.weight > 0 for each in datasets.validation] == [True, False]

    make_batch = partial(objective_of(config).make_batch, tokenizer=store.tokenizer)
    batch = Batches(datasets.training, make_batch, 50).for_step(1)
    is_text = ~(batch["inputs"] == USER).any(axis=1)
    assert is_text.sum() == 10 and batch["loss_mask"][is_text].all()
    assert not batch["loss_mask"][batch["targets"] == USER].any()

    plan = partial(lm.plan, init=trained_run, overrides={"train.epochs": 30})
    examples, mixed = plan(data=["chats.jsonl", text]).figures["sources"]
    assert (examples["share"], mixed["share"]) == (0.75, 0.25)
    assert examples["epochs"] == pytest.approx(30, abs=0.1)


def test_no_side_trains_on_what_the_other_holds_out(trained_run):
    stories = [prose(150, seed=n).replace("cat", f"cat{n}").replace("\n", "") for n in range(100)]
    rows = [{"messages": chat(f"Tell {n}", story)} for n, story in enumerate(stories[:60])]
    text = write_rows("text.jsonl", [{"text": f"{story} <|user|>"} for story in stories[30:]])
    _, store, _ = fitted(trained_run, [write_rows("a.jsonl", rows), text])

    def found_in(*sides):
        said = "".join(store.tokenizer.decode(ids_of(side)) for side in sides)
        return {story for story in stories if story in said}

    held_out = found_in(store.validation, store.text.validation)
    assert len(held_out) > 5 and not held_out & found_in(store.train, store.text.train)
    assert USER not in ids_of(store.text.train)


def test_what_may_not_be_plain_text_is_not_mixed_in(trained_run):
    chats("folder/chats.jsonl")
    write("folder/a.txt", prose(500, seed=1))
    with pytest.raises(UserError, match="holds conversations, among plain text"):
        fitted(trained_run, [chats(), "folder"])
    misspelt = write_rows("b.jsonl", [{"instructoin": prose(30, seed=n)} for n in range(50)])
    with pytest.raises(UserError, match="column instructoin may not be plain text"):
        fitted(trained_run, ["chats.jsonl", misspelt])
    with pytest.raises(UserError, match="has 1 number for 2 sources"):
        fitted(trained_run, ["chats.jsonl", "folder/a.txt"], data__weights="1")
    with pytest.raises(UserError, match=r"data\.text goes with"):
        fitted(trained_run, "folder/a.txt", data__text="folder/a.txt")


@pytest.mark.slow
def test_a_mixed_run_resumes_exactly_and_knows_what_it_has_seen(trained_run):
    data = [chats(longest=100), write("more.txt", prose(900, seed=9))]
    settings = {"train.steps": 8, "data.weights": "1,1"}
    train = partial(lm.train, init=trained_run, data=data, overrides=settings, devices=1)
    train(out="whole")
    train(stop_at=3)
    train(stop_at=5)
    shutil.rmtree(Path(os.environ["LM_CACHE"], "stores"))
    run = train()
    jax.tree.map(np.testing.assert_array_equal, saved(run.path), saved("whole"))
    assert run.val_loss == pytest.approx(column(run.path, "val_loss/chats.jsonl")[-1])
    assert column(run.path, "val_loss/more.txt")[-1] > run.val_loss / 10

    shutil.rmtree(Path(os.environ["LM_CACHE"], "stores"))
    assert not lineage_of(RunFolder(run.path)).lost
    scores = lm.score(run.path, "more.txt")
    assert scores["seen"]["tokens"] > 4 * scores["tokens"]
    assert lm.score(run.path, trained_run)["tokens"] == lm.score(trained_run)["tokens"]

    more = {"train.steps": 9, "data.text_weights": "3"}
    branch = lm.train(branch=run.path / "checkpoints/8", out="branch", overrides=more, devices=1)
    assert RunFolder(branch.path).config().data.all_weights == (1, 3)
    assert RunFolder(branch.path).record().parent.by_source == (4, 4)
    with pytest.raises(UserError, match=r"plain text .* has changed"):
        train(data=[data[0], write("other.txt", prose(900, seed=3))])


@pytest.fixture
def mixed(trained_run):
    """Its command names the text first, and its starting run is a copy."""
    shutil.copytree(trained_run, "base")
    data = [write("more.txt", prose(900, seed=9)), chats()]
    settings = {"train.steps": 2, "data.weights": "20,80"}
    return partial(lm.train, init="base", data=data, overrides=settings, devices=1)


@pytest.mark.slow
def test_a_branch_gives_no_source_anothers_weight(mixed, trained_run):
    checkpoint, data = mixed().path / "checkpoints/2", ["more.txt", "chats.jsonl"]

    def weights(data=None, checkpoint=checkpoint, **asked):
        asked = {"train.steps": 3} | {f"data.{key}": value for key, value in asked.items()}
        return resolve_run(None, data, "branch", None, asked, checkpoint).config.data.all_weights

    assert weights() == weights(data) == weights(data[::-1]) == (80, 20)
    assert weights(data, weights="30,70") == weights(data[::-1], weights="70,30") == (70, 30)
    assert weights(data, text_weights="5") == weights(text_weights="5") == (80, 5)
    assert weights([*data, write("new.txt", prose(900, seed=2))]) == (6, 1, 1)
    assert weights("chats.jsonl") == ()
    with pytest.raises(UserError, match=r"which number is for more\.txt"):
        weights(weights="20,80")

    alone = mixed(data="chats.jsonl", out="alone", overrides={"train.steps": 2})
    assert weights(data, alone.path / "checkpoints/2") == (3, 1)
    with pytest.raises(UserError, match="holds a different run"):
        mixed(out="alone", overrides={"train.steps": 2})
    with pytest.raises(UserError, match=r"both data\.weights and data\.text_weights"):
        fitted(trained_run, "chats.jsonl", data__text="more.txt", data__weights="80")
    write("more.txt", prose(900, seed=8))
    with pytest.raises(UserError, match=r"more\.txt has changed since"):
        lm.train(branch=checkpoint, overrides={"train.steps": 3}, devices=1)


@pytest.mark.slow
def test_mixed_text_is_shown_and_is_no_part_of_the_runs_own_loss(mixed, caplog):
    alone = mixed(data="chats.jsonl", out="alone", overrides={"train.steps": 2})
    mixed(stop_at=1)
    shutil.rmtree("base")
    run = mixed()
    assert (run.path.name, run.step) == ("instruct-chats", 2)
    assert column(run.path, "val_tokens")[-1] == column(alone.path, "val_tokens")[-1]
    assert len(RunFolder(run.path).outcome().sources) == 1
    assert f"more.txt, the loss is {column(run.path, 'val_loss/more.txt')[-1]:.4f}" in caplog.text

    assert {row["source"] for row in lm.inspect(run.path)} == {"chats.jsonl", "more.txt"}
    card = (lm.export(run.path, "exported") / "README.md").read_text()
    assert "It replies to prompts" in card and "was mixed in, from:\n\n```text\nmore.txt" in card


@pytest.mark.slow
def test_a_model_that_ends_worse_is_told_so(trained_run, caplog):
    settings = {"train.steps": 4, "optimizer.warmup_steps": 0}
    train = partial(lm.train, init=trained_run, data=write("a.txt", prose(900, 4)), devices=1)
    train(out="calm", overrides=settings)
    assert "worse than it started" not in caplog.text
    train(out="wild", overrides=settings | {"optimizer.learning_rate": 0.5})
    assert "worse than it started" in caplog.text
