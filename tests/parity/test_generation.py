"""Beam search and conversations on real models, against Transformers' `generate`."""

import io
import sys

import jax
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm import cli
from lm.inference.pool import Pool
from lm.network.hub import MODEL_ALIASES
from lm.runtime import allocator
from tests.helpers import engine_of
from tests.parity.test_chat_models import INSTRUCT

PROMPTS = ["The capital of France is", "Thanks for reading. See you next time", "1, 2,"]


@pytest.fixture(scope="module")
def their_gpt2():
    return AutoModelForCausalLM.from_pretrained(MODEL_ALIASES["gpt2"]).eval()


@pytest.mark.parametrize(
    ("beams", "options"),
    [
        (4, {}),
        (2, {"length_penalty": 2.0}),
        (5, {"length_penalty": 0.0}),
        (3, {"repetition_penalty": 1.5}),
    ],
)
def test_a_search_finds_transformers_text(gpt2, their_gpt2, beams, options):
    tokenizer, ended = engine_of(gpt2).tokenizer, []
    for sample in gpt2.sample(PROMPTS, beams=beams, max_tokens=16, **options):
        ids = torch.tensor([tokenizer.encode(sample.prompt)])
        found = their_gpt2.generate(ids, num_beams=beams, max_new_tokens=16, **options)
        ended.append(sample.finish_reason == "end_of_text")
        assert sample.tokens + [50256] * ended[-1] == found[0, ids.shape[1] :].tolist()
    assert not all(ended) and (any(ended) or options.get("length_penalty") != 0)


def test_the_chat_command_has_transformers_replies_and_reads_each_turn_once(monkeypatch, capsys):
    said = ["My name is Ada. Say hello.", "What is my name?"]
    theirs = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    messages, lengths = [{"role": "system", "content": "Be brief."}], []
    for text in said:
        messages.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(**inputs, max_new_tokens=60, do_sample=False)[0]
        lengths.append((start := inputs["input_ids"].shape[1], len(ids)))
        assert ids[-1] == tokenizer.eos_token_id
        messages.append({"role": "assistant", "content": tokenizer.decode(ids[start:-1])})

    prefilled, prefill = [], Pool.prefill

    def spy(pool, program):
        prefilled.append(sum(len(span.tokens) for span in pool._waiting))
        return prefill(pool, program)

    flags = ["--chat", "--system", "Be brief.", "--temperature", "0", "--max-tokens", "60"]
    monkeypatch.setattr(Pool, "prefill", spy)
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(said)))
    monkeypatch.setattr(sys, "argv", ["lm", "sample", INSTRUCT, *flags])
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_:
        cli.main()
    assert not exit_.value.code
    assert capsys.readouterr().out == "".join(m["content"] + "\n" for m in messages[2::2])
    (first, answered), (second, _) = lengths
    assert prefilled[0] == first - 1 and 0 < sum(prefilled[1:]) <= second - answered + 1


def test_a_task_compiles_few_programs(real_data, caplog):
    jax.clear_caches()
    with jax.log_compiles():
        lm.evaluate("distilgpt2", ["coqa"], limit=6, data_dir=real_data / "benchmarks", devices=1)
    assert 0 < sum(record.message.startswith("Compiling") for record in caplog.records) <= 24
