"""The decoder and the tokenizer against Transformers."""

import random
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

import lm
from lm.hub import MODEL_ALIASES
from lm.model.parameters import assemble, parameters_of
from lm.storage.huggingface import read_config, read_weights
from tests.helpers import MODERN, random_parameters

IDS = np.random.default_rng(0).integers(257, size=(2, 24))


def our_gradients(config, parameters):
    def loss(parameters):
        logits = assemble(config, parameters)(IDS[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, IDS[:, 1:]).mean()

    return jax.jit(jax.value_and_grad(loss))(parameters)


def their_loss(model):
    loss = model.eval()(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("name", ["gpt2", "distilgpt2"])
def test_logits_and_greedy_text_on_real_text(name):
    ours = lm.load(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL_ALIASES[name]).eval()
    decoder, tokenizer = ours._engine.decoder, ours._engine.tokenizer
    ids = np.array([tokenizer.encode(topics["types"])[:1024]])
    prompt = tokenizer.encode("The capital of France is")
    with torch.no_grad():
        continued = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
        single = theirs(torch.tensor(ids)).logits.numpy()
        double = theirs.double()(torch.tensor(ids)).logits.numpy()
    text = ours.generate("The capital of France is", max_tokens=20, temperature=0)
    assert text == tokenizer.decode(continued[0, len(prompt) :].tolist())

    # At a few positions GPT-2 magnifies float32's rounding to 1e-2, in Transformers as here. So
    # every logit of a full context is compared in float64, and in float32 the typical position.
    forward = jax.jit(lambda decoder, ids: decoder(ids))
    assert np.quantile(np.abs(forward(decoder, ids) - single).max(axis=-1), 0.9) < 1e-3
    with jax.enable_x64():
        parameters = {n: np.asarray(p, np.float64) for n, p in parameters_of(decoder).items()}
        found = forward(assemble(decoder.config, parameters, np.dtype("float64")), ids.copy())
        assert np.abs(found - double).max() < 1e-3


def test_gpt2_ids(gpt2):
    theirs = transformers.AutoTokenizer.from_pretrained(MODEL_ALIASES["gpt2"])
    choose = random.Random(0).choices
    noise = ["".join(choose("ab '’st19\n\t .é日🙂\u00a0", k=40)) for _ in range(500)]
    for text in ["".join(topics.values()), *noise]:
        assert gpt2._engine.tokenizer.encode(text) == theirs.encode(text)
    assert gpt2._engine.tokenizer.end_of_text == theirs.eos_token_id


def test_a_folder_that_transformers_saved(gpt2):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained("saved")
    transformers.AutoTokenizer.from_pretrained(MODEL_ALIASES["gpt2"]).save_pretrained("saved")
    assert lm.load("saved")._engine.tokenizer == gpt2._engine.tokenizer


@pytest.mark.parametrize("tied", [True, False])
def test_gradients_in_the_gpt2_layout(tied):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 32, "vocab_size": 257}
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, tie_word_embeddings=tied)
    )
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.3)
    theirs.save_pretrained("weights")
    expected_loss = their_loss(theirs)
    for parameter in theirs.parameters():
        parameter.data.copy_(parameter.grad)
    theirs.save_pretrained("gradients")

    config = read_config(Path("weights"))
    loss, found = our_gradients(config, read_weights(Path("weights"), config))
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    for name, expected in read_weights(Path("gradients"), config).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-6, rtol=1e-4, err_msg=name)


def test_gradients_in_the_modern_layout_which_is_qwen3s():
    config = transformers.Qwen3Config(
        vocab_size=257,
        hidden_size=MODERN.width,
        intermediate_size=MODERN.hidden,
        num_hidden_layers=MODERN.layers,
        num_attention_heads=MODERN.heads,
        num_key_value_heads=MODERN.kv_heads,
        head_dim=MODERN.head_size,
        rms_norm_eps=MODERN.norm_eps,
        tie_word_embeddings=False,
    )
    theirs, parameters = transformers.Qwen3ForCausalLM(config), random_parameters(MODERN)
    parts = {
        "attention_norm.scale": "input_layernorm",
        "feed_forward_norm.scale": "post_attention_layernorm",
        **{f"attention.{n}_norm.scale": f"self_attn.{n[0]}_norm" for n in ("query", "key")},
        **{
            f"attention.{n}.kernel": f"self_attn.{n[0]}_proj"
            for n in ("query", "key", "value", "output")
        },
        **{f"feed_forward.{n}.kernel": f"mlp.{n}_proj" for n in ("gate", "up", "down")},
    }
    names = {f"blocks.{n}.{a}": f"model.layers.{n}.{b}" for n in range(2) for a, b in parts.items()}
    names |= {
        "tokens.embedding": "model.embed_tokens",
        "head.embedding": "lm_head",
        "final_norm.scale": "model.norm",
    }

    def as_theirs(name, array):
        return np.array(array.T if name.endswith("kernel") else array)

    for name, value in parameters.items():
        theirs.get_submodule(names[name]).weight.data = torch.tensor(as_theirs(name, value))
    loss, found = our_gradients(MODERN, parameters)
    assert loss == pytest.approx(their_loss(theirs), abs=1e-5)
    for name, gradient in found.items():
        expected = theirs.get_submodule(names[name]).weight.grad
        np.testing.assert_allclose(as_theirs(name, gradient), expected, atol=1e-5, err_msg=name)
