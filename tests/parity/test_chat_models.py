"""Chat templates and end ids, against Transformers."""

from dataclasses import replace

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import lm
from lm.exchange.models import find_model
from lm.tokenizer.build import hub_tokenizer
from lm.tokenizer.chat import encode_chat
from tests.helpers import prose, write

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " What is 12 + 30?\n\n<b>é日🙂</b> "},
    {"role": "assistant", "content": "42"},
    {"role": "user", "content": ""},
]
EVERY_FEATURE = """{{ bos_token }}{{ strftime_now('%Y') }} {{ tools is none }} {{ mask_token }}
{% set seen = namespace(count=0) %}
{% for m in messages %}
    {% if m.role == 'system' %}{{ m.content }}{% continue %}{% endif %}
    {% if not m.content %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ m | tojson(indent=1) }}{{ m.content | trim }}{% endgeneration %}
{{ eos_token }}{{ unk_token }}{{ seen.count }}
{% endfor %}
{% if add_generation_prompt %}{{ pad_token }}go{% endif %}
"""


@pytest.mark.parametrize("template", [None, EVERY_FEATURE], ids=["its own", "every feature"])
def test_a_conversation_has_transformers_ids(template):
    ours, theirs = hub_tokenizer(INSTRUCT), PreTrainedTokenizerFast.from_pretrained(INSTRUCT)
    if template:
        ours = replace(ours, metadata=replace(ours.metadata, chat_template=template))
    for turns in (TURNS, TURNS[1:2]):
        for more in (True, False):
            expected = theirs.apply_chat_template(
                turns, chat_template=template, add_generation_prompt=more
            )
            assert encode_chat(ours, turns, more) == expected["input_ids"]
    assert (ours.eos, ours.end_ids) == (2, {0, 2})
    assert ours.fingerprint == hub_tokenizer("HuggingFaceTB/SmolLM2-135M").fingerprint


def test_an_exported_chat_model_answers_and_stops_as_the_original_does():
    def answer(name):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        inputs = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=60, do_sample=False)[0].tolist()
        ends = model.config.eos_token_id, model.generation_config.eos_token_id
        return ids, ends, tokenizer.special_tokens_map, tokenizer.decode(ids, True)

    expected = answer(INSTRUCT)
    assert answer(lm.export(INSTRUCT, "out")) == expected and expected[0][-1] == 2


def test_a_gpt2_with_its_own_tokens_keeps_them_through_fine_tuning_and_export():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_special_tokens({"eos_token": "<|EOS|>", "bos_token": "<|BOS|>"})
    tokenizer.add_tokens(["<word>"])
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}<word>{{ eos_token }}"
    tokenizer.save_pretrained("theirs")
    eos, sizes = tokenizer.eos_token_id, {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, vocab_size=len(tokenizer), eos_token_id=eos)
    transformers.GPT2LMHeadModel(config).save_pretrained("theirs")
    assert find_model("theirs").tokenizer.end_ids == {eos, 50256}

    overrides = {"train.steps": 1, "train.batch_size": 2, "optimizer.warmup_steps": 0}
    run = lm.train(init="theirs", data=write("a.txt", prose(600)), overrides=overrides, devices=1)
    copy = AutoTokenizer.from_pretrained(lm.export(run.path, "out"))
    ids = copy.apply_chat_template(TURNS)["input_ids"]
    assert ids == tokenizer.apply_chat_template(TURNS)["input_ids"]
    assert copy.decode(ids, skip_special_tokens=True) == "Be brief.<word>"
    # Training put end-of-text between its documents, so that ends a text now too.
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [eos, 50256]
