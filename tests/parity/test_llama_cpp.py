"""GGUF files, as the real llama.cpp runs them."""

import http.client
import json
import random
import socket
import subprocess
import time
import unicodedata
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from transformers import AutoTokenizer

import lm
from bench.llama_cpp import llama_cpp_program
from bench.quantization import FLOAT32_CACHE, loss_in_llama_cpp, loss_in_lm
from lm.data.template import Template, encode_input
from lm.exchange.hf.export import write_prompting
from lm.exchange.models import find_model
from lm.tokenizer.base import Metadata
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from lm.tokenizer.build import train_bpe
from tests.data.test_prompt_template import PROMPTS, messages_for, user
from tests.exchange.test_gguf import changed
from tests.helpers import GPT2, MODERN, prose, random_run, train_quickly, write
from tests.tokenizer.test_huggingface import family

AWKWARD = [  # model-written
    "It's 12:45, and they'LL pay $1,234,567.89 (or £0.5) , won't they ?",
    "  two spaces,\ttab,\r\nCRLF,\n\n\n   blank lines   7 and a last space ",
    "naïve café, cafe\u0301, Straße, İstanbul, ǅ, ½ ² ٣٤ Ⅷ",
    "日本語のテキスト。한국어 Привет, мир! مرحبا שלום ไทย",
    "👩‍👩‍👧 🇫🇷 🙂🙂\u00a0\u2003\u200b\u2028\u3000\ufeff\ufffd ▁Ġ Ċ ÿÿ",
    "def f(x):\n    return {'a': x**2}  # \\n is not a newline\n\t\x00\x7f\x0c",
    "aaaaaaaaaaaaaaaaaaaaa ........... ===========\n\n \n" + " " * 70,
]
_MARKS = "aab  '’sSt119\n\r\t..é日🙂\u00a0"
NOISE = ["".join(random.Random(n).choices(_MARKS, k=40)) for n in range(100)]
TEXT = topics["types"][:20_000]
TEXTS = [*AWKWARD, *NOISE, TEXT]
LETTERS = character_tokenizer([prose(100), "é日🙂ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"])


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, **request):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(
                "POST" if request else "GET", path, json.dumps(request) * bool(request)
            )
            response = connection.getresponse()
            answer = json.load(response)
        if response.status != 200:
            raise ConnectionError(answer)
        return answer

    def encode(self, text, parse_special=True):
        request = {"content": text, "add_special": True, "parse_special": parse_special}
        return self.ask("/tokenize", **request)["tokens"]

    def greedy(self, prompt, count):
        options = {"temperature": 0, "n_probs": 1, "return_tokens": True, "cache_prompt": False}
        return self.ask("/completion", prompt=prompt, n_predict=count, **options)


@contextmanager
def serving(file):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(probe.getsockname()[1])
    command = [llama_cpp_program("llama-server"), "--model", file, *FLOAT32_CACHE, "--no-warmup"]
    command += ["--host", "127.0.0.1", "--port", server.port, "--ctx-size", 256, "--parallel", 1]
    command += ["--threads", 1, "--device", "none", "--fit", "off", "--offline"]
    log = Path("server.log")
    with log.open("wb") as out:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=out)
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_bytes()[-3000:]
            with suppress(ConnectionError):
                server.ask("/health")
                break
            time.sleep(0.02)
        yield server
    finally:
        process.kill()
        process.wait()
        Path(file).unlink()


def assert_same_ids(server, tokenizer, texts=TEXTS):
    for text in texts:
        assert server.encode(text) == list(tokenizer.encode_prompt(text)), text


def assert_same_greedy_tokens(server, model, prompt, count, tolerance=1e-3):
    [ours] = model.sample(prompt, temperature=0, max_tokens=count)
    theirs = server.greedy(prompt, count)
    assert theirs["tokens"] == ours.tokens and theirs["content"] == ours.text
    logprobs = [token["logprob"] for token in theirs["completion_probabilities"]]
    np.testing.assert_allclose(logprobs, ours.logprobs, atol=tolerance)
    assert len(ours.tokens) == count


LLAMA = changed(MODERN, qk_norm=False, rope_theta=50.0)
QWEN2 = changed(LLAMA, qkv_bias=True, head_size=8)
LINEAR = {"rope_scaling": "linear", "rope_factor": 3.0}
LLAMA3 = {"rope_scaling": "llama3", "rope_factor": 4.0, "rope_original_context": 32}
YARN = {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_context": 256}
OWN_YARN = YARN | {"rope_beta_fast": 20.0, "rope_beta_slow": 2.0, "rope_truncate": False}
LAYOUTS = {
    "gpt2": GPT2,
    "gpt2, untied and unbiased": changed(GPT2, bias=False, tied_head=False, embedding_norm=True),
    "llama, tied and biased": changed(LLAMA, bias=True, tied_head=True),
    "llama, linear": changed(LLAMA, **LINEAR),
    "llama, llama3": changed(LLAMA, **LLAMA3),
    "llama, own yarn": changed(LLAMA, **OWN_YARN),
    "qwen2, yarn": changed(QWEN2, **YARN),
    "qwen2, llama3": changed(QWEN2, **LLAMA3),
    "qwen2, own head size": changed(QWEN2, head_size=16),
    "qwen3, embedding norm": changed(MODERN, embedding_norm=True, tied_head=True),
    "qwen3, yarn's own factor": changed(MODERN, **YARN, rope_attention_factor=1.5),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_random_model_with_a_padded_vocabulary(name):
    random_run("run", changed(LAYOUTS[name], vocab_size=LETTERS.vocab_size + 7), LETTERS)
    # llama.cpp reads GELU from a float16 table.
    tolerance = 5e-3 if name.startswith("gpt2") else 1e-4
    with serving(lm.export("run", "model.gguf")) as server:
        prompt = "the cat sat on a mat and then é日🙂 RAN 12"
        assert_same_greedy_tokens(server, lm.load("run"), prompt, 12, tolerance)


TOKENIZERS = {
    "bytes": byte_tokenizer,
    "char": lambda: character_tokenizer(TEXTS),
    "bpe": lambda: train_bpe(TEXTS * 2, 1500),
    "qwen": lambda: family("qwen")[1],
    "llama": lambda: family("llama")[1],
    "llama2": lambda: family("llama2")[1],
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_tokenizer_gives_the_same_ids_and_pieces(kind):
    tokenizer = TOKENIZERS[kind]()
    random_run("run", changed(MODERN, vocab_size=tokenizer.vocab_size), tokenizer)
    texts = [*TEXTS, "a<tag> <tag>b"]
    if kind == "qwen":  # which is left to the caller, as the export says
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    with serving(lm.export("run", "model.gguf")) as server:
        assert_same_ids(server, tokenizer, texts)
        for token in server.ask("/tokenize", content="".join(texts), with_pieces=True)["tokens"]:
            piece = token["piece"]
            piece = piece.encode() if isinstance(piece, str) else bytes(piece)
            assert piece == tokenizer.piece(token["id"])
        marker = tokenizer.decode([tokenizer.end_of_text])
        assert server.encode(marker) == [*tokenizer.prefix, tokenizer.end_of_text]
        if kind == "char":
            assert server.encode("a本語\u2603b") == tokenizer.encode("a本語b")


def test_a_model_trained_here_and_its_q8_0_file():
    corpus = write("corpus.txt", prose(6000))
    sizes = {"model__width": 32, "model__hidden": 40, "model__context": 64}
    run = train_quickly(data__tokenizer="bpe:275", train__steps=100, **sizes)
    with serving(lm.export(run.path, "model.gguf")) as server:
        assert_same_greedy_tokens(server, run.load(), "the cat", 40)
    expected = loss_in_lm(run.path, corpus.read_text(), 16, 64)
    for quantize, tolerance in ((None, 1e-4), ("q8_0", 0.01)):
        file = lm.export(run.path, f"{quantize}.gguf", quantize=quantize)
        assert loss_in_llama_cpp(file, corpus, 16, 64) == pytest.approx(expected, abs=tolerance)
    assert expected < 2


def test_each_of_three_end_tokens_stops_it():
    config = changed(MODERN, vocab_size=LETTERS.vocab_size)
    ends = tuple(LETTERS.encode("ABC"))
    random_run("run", config, replace(LETTERS, metadata=Metadata(ends=ends)))
    with serving(lm.export("run", "model.gguf")) as server:
        for token in (*ends, LETTERS.end_of_text, *LETTERS.encode("D")):
            answer = server.ask("/completion", prompt="a", n_predict=3, logit_bias=[[token, 100]])
            assert answer["stop_type"] == ("limit" if LETTERS.piece(token) == b"D" else "eos")


@pytest.mark.parametrize(("prompt", "kind"), [(0, "bytes"), (1, "metaspace"), (2, "llama")])
def test_a_tuned_runs_prompt_is_its_chat_template_here_and_in_transformers(prompt, kind):
    tokenizer = byte_tokenizer() if kind == "bytes" else family(kind)[1]
    tokenizer = tokenizer.with_metadata(not_special=frozenset())  # as in Llama 2's own
    template = Template(prompt=PROMPTS[prompt], answer="{answer}")
    random_run(
        "run", changed(MODERN, vocab_size=tokenizer.vocab_size), tokenizer, template=template
    )
    write_prompting(find_model("run"), Path("folder"))
    theirs = AutoTokenizer.from_pretrained("folder")
    with serving(lm.export("run", "model.gguf")) as server:
        for text in messages_for(template, 10):
            expected = list(encode_input(text, template, tokenizer, for_encoder=False))
            rendered = server.ask("/apply-template", messages=user(text))["prompt"]
            assert server.encode(rendered) == expected
            assert theirs.apply_chat_template(user(text))["input_ids"] == expected
        with pytest.raises(ConnectionError, match="JSON object of strings"):
            server.ask("/apply-template", messages=user('{"question": 1}'))


def test_gpt2(gpt2):
    with serving(lm.export("gpt2", "model.gguf")) as server:
        assert_same_ids(server, find_model("gpt2").tokenizer)
        assert_same_greedy_tokens(server, gpt2, "The capital of France is", 16, tolerance=5e-3)


def test_a_chat_model_has_its_template_and_stops():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    [ours] = lm.load(name, precision="float32").sample(prompt, temperature=0, max_tokens=16)
    tokenizer = find_model(name).tokenizer
    reply = list(takewhile(lambda token: token != tokenizer.eos, ours.tokens))
    with serving(lm.export(name, "model.gguf")) as server:
        assert_same_ids(server, tokenizer, [*TEXTS, prompt, "a \x04 byte with no token"])
        assert server.ask("/apply-template", messages=messages)["prompt"] == prompt
        assert server.greedy(prompt, 40)["tokens"] == [*reply, tokenizer.eos]
        answer = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=40)
    [choice] = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        tokenizer.decode(reply),
        "stop",
    )
    assert "Paris" in tokenizer.decode(reply)
