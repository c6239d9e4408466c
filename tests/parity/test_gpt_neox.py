"""Pythia's family against Transformers, in both directions."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm.exchange.hf.config_json import read_config
from lm.exchange.hf.weight_files import read_weights
from lm.exchange.models import find_model
from lm.model.parameters import assemble
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.export import write_huggingface_tokenizer
from tests.exchange.test_gguf import changed
from tests.helpers import GPT2, prose, random_run, write
from tests.parity.test_export import opened
from tests.parity.test_imports import assert_close, our_logits, their_logits
from tests.parity.test_llama_cpp import LETTERS, assert_same_greedy_tokens, assert_same_ids, serving
from tests.parity.test_transformers import our_gradients, their_loss

PYTHIA = "EleutherAI/pythia-70m"
NEOX = changed(
    GPT2,
    heads=2,
    context=128,
    positions="rotary",
    rotary_fraction=0.25,
    parallel_block=True,
    activation="gelu_erf",
    tied_head=False,
)
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 257}
SIZES |= {"intermediate_size": 48, "max_position_embeddings": 128, "eos_token_id": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def save_random(changes):
    """A model in `theirs`, whose config.json spells `changes` as they are given."""
    torch.manual_seed(0)
    keys = json.dumps(SIZES | changes | {"model_type": "gpt_neox"})
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**json.loads(keys)))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained("theirs")
    write("theirs/config.json", keys)
    write_huggingface_tokenizer(byte_tokenizer(), Path("theirs"), NEOX)
    return model


def assert_same_gradients(theirs, config, parameters):
    expected_loss = their_loss(theirs)
    for parameter in theirs.parameters():
        parameter.data.copy_(parameter.grad)
    theirs.save_pretrained("gradients")
    loss, found = our_gradients(config, parameters)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    expected = read_weights(Path("gradients"), read_config(Path("gradients")))
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, expected[name], atol=2e-6, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_parallel_residual": False, "rotary_pct": 0.5, "rotary_emb_base": 500},
        {"rope_parameters": {"partial_rotary_factor": 0.75, "rope_theta": 90.0}, "rotary_pct": 0.5},
        {"rope_scaling": YARN, "rotary_pct": 0.5, "tie_word_embeddings": True},
    ],
)
def test_an_import_has_transformers_logits_and_gradients_and_goes_back(changes):
    theirs = save_random(changes)
    expected = their_logits("theirs")
    assert_close(our_logits("theirs"), expected)
    assert_close(their_logits(lm.export("theirs", "out")), expected)
    stored = find_model("theirs")
    assert_same_gradients(theirs, stored.config, stored.read_parameters())


@pytest.mark.parametrize(
    "changes", [{}, {"parallel_block": False, "bias": False, "activation": "relu"}]
)
def test_an_export_has_our_logits_and_gradients(changes):
    config = changed(NEOX, **changes)
    parameters = random_run("run", config, byte_tokenizer())
    theirs, _ = opened(lm.export("run", "out"))
    assert type(theirs) is transformers.GPTNeoXForCausalLM
    assert_close(their_logits("out"), our_logits("run"))
    assert_same_gradients(theirs, config, parameters)


def test_an_exported_classifier_gives_our_logits():
    config = changed(NEOX, labels=("a", "b", "c"))
    model = assemble(config, random_run("run", config, byte_tokenizer()))
    theirs, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        lm.export("run", "out"), output_loading_info=True
    )
    assert not any(report.values()) and find_model("out").config.labels == config.labels
    ids = np.array([list(b"the cat sat")])
    expected = model.classifier(model.final_hidden(model.transform(ids)))[-1:]
    assert_close(theirs(torch.tensor(ids)).logits.detach(), expected)


@pytest.mark.parametrize("targets", ["query,key,value,output,up,down", "query,value"])
def test_peft_gets_the_adapters_of_a_fused_matrix(targets):
    save_random({})
    settings = {"lora.rank": 3, "lora.targets": targets, "train.steps": 3}
    settings |= {"train.sequence_length": 16, "train.batch_size": 2}
    settings |= {"optimizer.learning_rate": 1e-2, "optimizer.warmup_steps": 0}
    corpus = write("a.txt", prose(300))
    lm.train(init="theirs", data=corpus, out="run", overrides=settings, devices=1)
    lm.export("run", "adapter", adapter=True)
    ids = torch.tensor([list(b"the cat sat on a mat")])
    with torch.no_grad():
        found = AutoPeftModelForCausalLM.from_pretrained("adapter")(ids).logits
        before = AutoModelForCausalLM.from_pretrained("theirs")(ids).logits
        after = AutoModelForCausalLM.from_pretrained(lm.export("run", "merged"))(ids).logits
    assert_close(found, after)
    assert (before - after).abs().max() > 0.05


@pytest.mark.parametrize("parallel_block", [True, False])
def test_llama_cpp_runs_a_random_model(parallel_block):
    changes = {"parallel_block": parallel_block, "activation": "gelu", "rotary_fraction": 0.5}
    random_run("run", changed(NEOX, vocab_size=LETTERS.vocab_size + 7, **changes), LETTERS)
    with serving(lm.export("run", "model.gguf")) as server:
        prompt = "the cat sat on a mat and then é日🙂 RAN 12"
        # llama.cpp reads GELU from a float16 table.
        assert_same_greedy_tokens(server, lm.load("run"), prompt, 12, tolerance=5e-3)


def test_pythias_logits_and_greedy_text():
    stored = find_model(PYTHIA)
    theirs = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    ids = np.array([stored.tokenizer.encode(topics["types"])[:256]])
    prompt = stored.tokenizer.encode("The capital of France is")
    with torch.no_grad():
        made = theirs.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        single = theirs(torch.tensor(ids)).logits.numpy()
        double = theirs.double()(torch.tensor(ids)).logits.numpy()
    text = lm.load(PYTHIA).generate("The capital of France is", max_tokens=16, temperature=0)
    assert text == stored.tokenizer.decode(made[0, len(prompt) :].tolist())

    # Its logits pass 1,000, so Transformers' own float32 and float64 differ by 0.02. Even in
    # float64, Transformers computes the rotary angles in float32.
    forward = jax.jit(lambda model, ids: model(ids))
    parameters = stored.read_parameters()
    assert np.abs(forward(assemble(stored.config, parameters), ids) - single).max() < 0.1
    with jax.enable_x64():
        precise = {name: np.asarray(value, np.float64) for name, value in parameters.items()}
        found = forward(assemble(stored.config, precise, np.dtype("float64")), ids.copy())
        assert np.abs(found - double).max() < 0.02


def test_pythias_ids_before_and_after_an_export():
    ours = find_model(PYTHIA).tokenizer
    parts = [*"ab '’st19\n\t .é日🙂\u00a0", "e\u0301", "  ", " " * 27, "<|padding|>"]
    choose = random.Random(0).choices
    texts = ["".join(topics.values()), *("".join(choose(parts, k=30)) for _ in range(300))]
    theirs, tokenizer = opened(lm.export(PYTHIA, "out"))
    assert theirs.config.vocab_size == ours.vocab_size == 50_277  # of its 50,304 embeddings
    for auto in (AutoTokenizer.from_pretrained(PYTHIA), tokenizer):
        for text in texts:
            assert ours.encode(text) == auto.encode(text)
            assert ours.decode(ours.encode(text)) == auto.decode(auto.encode(text))
        assert ours.end_of_text == auto.eos_token_id


def test_llama_cpp_runs_pythia(caplog):
    with serving(lm.export(PYTHIA, "model.gguf")) as server:
        code = "def f(x):\n        return x  # two   spaces\n\n" + " " * 70 + "end"
        assert_same_ids(server, find_model(PYTHIA).tokenizer, [code, topics["types"][:20_000]])
        assert_same_greedy_tokens(server, lm.load(PYTHIA), "The capital of France is", 16, 0.05)
    assert "approximates this model's GELU" in caplog.text
