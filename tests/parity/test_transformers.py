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
from lm.exchange.hf.config_json import read_config
from lm.exchange.hf.weight_files import read_weights
from lm.inference.matmuls import stored_parameters
from lm.inference.requests import Sampling
from lm.inference.sampling import filtered, penalised, stack_rules
from lm.model.parameters import assemble
from lm.network.hub import MODEL_ALIASES
from lm.tokenizer.build import hub_tokenizer, named_tokenizer
from tests.helpers import engine_of

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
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
    decoder, tokenizer = engine_of(ours).decoder, engine_of(ours).tokenizer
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
        parameters = {n: np.asarray(p, np.float64) for n, p in stored_parameters(decoder).items()}
        found = forward(assemble(decoder.config, parameters, np.dtype("float64")), ids.copy())
        assert np.abs(found - double).max() < 1e-3


def test_attention_maps_have_transformers_weights_and_predictions(gpt2):
    maps = lm.attention(gpt2, "When Mary and John went to the store, John gave a 🍎 to")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL_ALIASES["gpt2"], attn_implementation="eager"
    )
    with torch.no_grad():
        output = theirs.eval()(torch.tensor([maps.ids]), output_attentions=True)
    np.testing.assert_allclose(maps.weights, torch.cat(output.attentions), atol=2e-5)
    probabilities = output.logits[0].softmax(-1)
    bits = -probabilities[range(len(maps.ids) - 1), maps.ids[1:]].log2()
    np.testing.assert_allclose(maps.surprise[1:], bits, atol=1e-3)
    found = [[probability for _, probability in row] for row in maps.predictions]
    np.testing.assert_allclose(found, probabilities.topk(5).values, atol=1e-4)


def test_gpt2_ids(gpt2):
    theirs = transformers.AutoTokenizer.from_pretrained(MODEL_ALIASES["gpt2"])
    choose = random.Random(0).choices
    noise = ["".join(choose("ab '’st19\n\t .é日🙂\u00a0", k=40)) for _ in range(500)]
    for text in ["".join(topics.values()), *noise]:
        assert engine_of(gpt2).tokenizer.encode(text) == theirs.encode(text)
    assert engine_of(gpt2).tokenizer.end_of_text == theirs.eos_token_id


def test_a_folder_that_transformers_saved(gpt2):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained("saved")
    transformers.AutoTokenizer.from_pretrained(MODEL_ALIASES["gpt2"]).save_pretrained("saved")
    assert engine_of(lm.load("saved")).tokenizer == engine_of(gpt2).tokenizer


GPT2 = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 32}
LLAMA = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "head_dim": 12}
LLAMA |= {"num_key_value_heads": 2, "intermediate_size": 48, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", GPT2),
        ("gpt2", GPT2 | {"tie_word_embeddings": False}),
        ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", LLAMA | {"tie_word_embeddings": True}),
    ],
)
def test_gradients_of_a_random_model_that_transformers_saved(kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=257, **settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.3)
    theirs.save_pretrained("weights", max_shard_size="50KB")
    expected_loss = their_loss(theirs)
    for parameter in theirs.parameters():
        parameter.data.copy_(parameter.grad)
    theirs.save_pretrained("gradients")

    config = read_config(Path("weights"))
    loss, found = our_gradients(config, read_weights(Path("weights"), config))
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    for name, expected in read_weights(Path("gradients"), config).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-6, rtol=1e-4, err_msg=name)


def test_smollm2s_logits_and_greedy_text_with_a_repetition_penalty():
    ours = lm.load(SMOLLM2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    decoder, tokenizer = engine_of(ours).decoder, engine_of(ours).tokenizer
    ids = np.array([tokenizer.encode(topics["types"])[:512]])
    with torch.no_grad():
        expected = theirs(torch.tensor(ids)).logits.numpy()
    assert np.abs(jax.jit(lambda decoder: decoder(ids))(decoder) - expected).max() < 1e-3
    prompt = torch.tensor([tokenizer.encode("The capital of France is")])
    for penalty in (1.0, 1.3):
        made = theirs.generate(
            prompt, max_new_tokens=16, do_sample=False, repetition_penalty=penalty
        )
        text = ours.generate(
            "The capital of France is", max_tokens=16, temperature=0, repetition_penalty=penalty
        )
        assert text == tokenizer.decode(made[0, prompt.shape[1] :].tolist())


def test_smollm2s_ids():
    # AutoTokenizer would rebuild it as GPT-2's, without the step that splits off digits.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    ours = hub_tokenizer(SMOLLM2)
    parts = [*"ab '’st19½\n\t .é日🙂\u00a0\x04\x1d\U00040000", "<|im_start|>"]
    choose = random.Random(0).choices
    for text in ["".join(topics.values()), *("".join(choose(parts, k=30)) for _ in range(500))]:
        assert ours.encode(text) == theirs.encode(text)
    assert ours.end_of_text == theirs.eos_token_id


def test_a_qwen_tokenizer_that_transformers_saved():
    text = "".join(topics.values())[:50_000] + " e\u0301té 12345...\n\n" * 9
    theirs = transformers.Qwen2Tokenizer().train_new_from_iterator([text], 600)
    theirs.add_tokens(["<think>"])
    theirs.save_pretrained("saved")
    ours, text = named_tokenizer("saved"), f"<think>{text}"
    assert ours.encode(text) == transformers.AutoTokenizer.from_pretrained("saved").encode(text)
    assert ours._tiktoken.normalizer == "NFC"


def test_filters_give_transformers_distribution():
    logits, seen = np.random.default_rng(0).normal(size=200) * 3, [1, 5, 5, 9, 150]
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(60),
            transformers.TopPLogitsWarper(0.95),
            transformers.MinPLogitsWarper(0.03),
        ]
    )
    expected = steps(torch.tensor([seen]), torch.tensor(logits[None])).softmax(-1)[0]
    rules = stack_rules([Sampling(1.5, 60, 0.95, 0.03, 1.4)])
    shaped = penalised(logits[None], np.isin(range(200), seen), rules.repetition_penalty)
    found = jax.nn.softmax(filtered(shaped, rules))[0]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
