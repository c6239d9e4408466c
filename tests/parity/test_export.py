"""Exports, as stock Transformers opens them."""

import random
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm.config.presets import presets
from lm.objectives.settings import load_config
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from lm.tokenizer.build import hub_tokenizer, train_bpe
from tests import reference
from tests.helpers import GPT2, MODERN, random_run, train_quickly, write

MARKS = "ab '’st19\n\t .é日🙂\u00a0"
NOISE = ["".join(random.Random(n).choices(MARKS, k=40)) for n in range(200)]
TEXT = topics["types"][:20_000]
DECODERS = [name for name in presets() if load_config(name).train.objective == "causal"]
EXPORTABLE = [name for name in DECODERS if name != "transformer-2017"]
TOKENIZERS = {
    "bytes": byte_tokenizer,
    "char": lambda: character_tokenizer([TEXT, MARKS]),
    "bpe": lambda: train_bpe([TEXT, *NOISE], 700),
    "gpt2": lambda: hub_tokenizer("gpt2"),
    "smollm2": lambda: hub_tokenizer("HuggingFaceTB/SmolLM2-135M"),
}


def opened(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, local_files_only=True, output_loading_info=True
    )
    assert not any(report.values())
    return model, AutoTokenizer.from_pretrained(folder, local_files_only=True)


def shrunk(preset):
    sizes = {"layers": 2, "width": 32, "heads": 4, "hidden": 48, "context": 64}
    return load_config(preset).model.model_copy(update=sizes)


@pytest.mark.parametrize(
    ("model", "kind", "stock"),
    [
        *((GPT2, kind, "gpt2") for kind in ("char", "bpe")),
        *((MODERN, kind, "qwen3") for kind in ("char", "gpt2", "smollm2")),
        # Under the type `qwen2`, AutoTokenizer would split text as Qwen does.
        (MODERN.model_copy(update={"qk_norm": False, "qkv_bias": True}), "bpe", "llama"),
        (GPT2.model_copy(update={"bias": False, "tied_head": False}), "gpt2", "gpt2"),
        (MODERN.model_copy(update={"qk_norm": False, "rope_theta": 50.0}), "char", "llama"),
        (
            MODERN.model_copy(update={"qk_norm": False, "bias": True, "tied_head": True}),
            "bpe",
            "llama",
        ),
        (MODERN.model_copy(update={"embedding_norm": True, "tied_head": True}), "bpe", "qwen3"),
        *((model, "bytes", None) for model in dict.fromkeys(map(shrunk, EXPORTABLE))),
    ],
)
def test_a_random_model_with_a_padded_vocabulary(model, kind, stock):
    ours = TOKENIZERS[kind]()
    model = model.model_copy(update={"vocab_size": ours.vocab_size + 7})
    parameters = random_run("run", model, ours)
    theirs, tokenizer = opened(lm.export("run", "out"))
    assert stock in (None, theirs.config.model_type) and tokenizer.eos_token_id == ours.end_of_text
    for text in (TEXT, *NOISE):
        assert tokenizer.encode(text) == ours.encode(text)
        assert tokenizer.decode(ours.encode(text)) == text
    ids = ours.encode(TEXT)[:64]
    with torch.no_grad():
        logits = theirs(torch.tensor([ids])).logits[0].numpy()
    expected = reference.logits(model, parameters, ids)[:, : ours.vocab_size]
    assert np.abs(logits - expected).max() < 1e-4


def test_a_model_trained_here_gives_the_same_greedy_text():
    write("corpus.txt", "the cat sat on a mat, and my dog ran home.\n" * 200)
    run = train_quickly(data__tokenizer="bpe:270", train__steps=300, model__context=64)
    theirs, tokenizer = opened(lm.export(run.path, "out"))
    inputs = tokenizer("the cat", return_tensors="pt")
    made = theirs.generate(**inputs, max_new_tokens=40, do_sample=False)
    expected = run.load().generate("the cat", max_tokens=40, temperature=0)
    assert tokenizer.decode(made[0]) == "the cat" + expected and len(set(expected)) > 9
