"""examples/dpo.py against TRL's DPOTrainer, from the same rows of text to the gradients."""

import jax
import numpy as np
import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import lm
from lm.config.schema import Config
from lm.data.prepare import prepare_corpus
from lm.exchange.models import find_model
from lm.model import lora
from lm.model.layers import NO_DROPOUT
from lm.objectives import objective_of
from lm.registry import with_plugin_settings
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.replies import with_chat_template
from lm.training.forward import TrainingForward
from lm.training.state import REFERENCE
from tests.helpers import (
    MODERN,
    ROOT,
    import_plugin,
    make_parallel,
    random_parameters,
    random_run,
    write_rows,
)

BETA = 0.03
MODEL = MODERN.model_copy(update={"context": 128})
TOKENIZER = with_chat_template(byte_tokenizer())
ROWS = [
    {"prompt": "2+2?", "chosen": "Four.", "rejected": "Five, I think."},
    {"prompt": "A pet?", "chosen": "A small cat", "rejected": "No"},
    {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
    {"prompt": "Café?", "chosen": "Oui", "rejected": "Thé"},
    {"prompt": "Up?", "chosen": "Down", "rejected": "Left or right"},
]


def our_loss(settings):
    """The mean over all the pairs, as a function of the trained parameters and the frozen ones."""
    import_plugin(ROOT / "examples/dpo.py")
    held_out = [{"prompt": "Other", "chosen": "a", "rejected": "b"}]
    settings = settings | {"train.objective": "dpo", "train.dpo.beta": BETA}
    settings["data.sources"] = str(write_rows("rows.jsonl", ROWS))
    settings["data.val"] = str(write_rows("held.jsonl", held_out))
    config = with_plugin_settings(Config(model=MODEL).changed(settings))
    objective = objective_of(config)
    rows = objective.datasets(prepare_corpus(objective.example_format, None, TOKENIZER)).training
    assert len(rows) < len(ROWS), "Some pairs should share a row."
    batch = objective.make_batch([rows[n] for n in range(len(rows))], None, TOKENIZER)
    batch = {name: np.concatenate([x, np.zeros_like(x[:1])]) for name, x in batch.items()}
    assert batch["loss_mask"].sum() == len(ROWS)
    context = make_parallel(config).context

    def loss(trained, frozen):
        model = TrainingForward(context, trained | frozen)
        return objective.summed_loss(model, batch, NO_DROPOUT).total / len(ROWS)

    return config, loss


def their_loss(rows):
    """TRL's, with its gradients in lm's layout: they are saved and read as a model's weights."""
    policy, reference = map(AutoModelForCausalLM.from_pretrained, ("policy", "reference"))
    trainer = DPOTrainer(
        policy,
        reference,
        DPOConfig("trl", beta=BETA, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained("policy"),
    )
    loss = trainer.compute_loss(policy, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    for parameter in policy.parameters():
        parameter.data = parameter.grad
    policy.save_pretrained("gradients")
    return loss.item(), find_model("gradients", "bytes").read_parameters()


def as_reference(parameters):
    return {REFERENCE + name: value for name, value in parameters.items()}


def as_turns(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}


@pytest.mark.parametrize("prompt", [None, "Q: {prompt}\n"], ids=["chat", "prompt"])
def test_the_loss_and_its_gradients_are_trls(prompt, monkeypatch):
    reference = random_run("first", MODEL, TOKENIZER)
    monkeypatch.setattr("tests.helpers.random_parameters", lambda c: random_parameters(c, seed=1))
    policy = random_run("second", MODEL, TOKENIZER)
    lm.export("first", "reference")
    lm.export("second", "policy")
    rows = [row | {"prompt": prompt.format(**row)} if prompt else as_turns(row) for row in ROWS]
    expected, expected_gradients = their_loss(rows)

    _, loss = our_loss({"data.prompt": prompt})
    found, gradients = jax.jit(jax.value_and_grad(loss))(policy, as_reference(reference))
    assert abs(expected - np.log(2)) > 0.01, "The two models should differ."
    assert found == pytest.approx(expected, abs=1e-5)
    assert gradients.keys() == expected_gradients.keys()
    for name, gradient in gradients.items():
        assert np.abs(gradient).max() > 1e-3
        np.testing.assert_allclose(gradient, expected_gradients[name], atol=1e-5, err_msg=name)


def test_under_lora_the_reference_is_the_model_without_its_adapters():
    """The test above vouches for the loss of a model with a copy of its start."""
    base, random = random_parameters(MODEL), np.random.default_rng(0)
    config, with_adapters = our_loss({"lora.rank": 2, "train.init": "base"})
    shapes = lora.adapter_shapes(MODEL, config.lora)
    adapters = {name: random.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    _, with_a_copy = our_loss({})
    expected = jax.jit(with_a_copy)(lora.merge(base | adapters, config.lora), as_reference(base))
    assert abs(expected - np.log(2)) > 0.01
    assert jax.jit(with_adapters)(adapters, base) == pytest.approx(float(expected), abs=1e-5)
