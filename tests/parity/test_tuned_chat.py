"""A base model that is taught to chat gives the same reply, and stops, wherever it goes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm.exchange.models import find_model
from lm.model.parameters import assemble
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer
from lm.tokenizer.build import train_bpe
from lm.tokenizer.bytelevel import GPT2_PATTERN
from lm.tokenizer.chat import encode_chat
from lm.training.setup.corpus import corpus_for
from lm.training.setup.fitting import fit_to_store
from lm.training.setup.resolve import resolve_run
from tests.helpers import MODERN, edit_json, prose, random_run, write_rows
from tests.parity.test_llama_cpp import serving

# Its end of a turn is none of the model's end ids, and has an embedding that was never trained.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_lm_transformers_peft_and_llama_cpp_give_the_reply_that_was_taught():
    plain, marks = byte_tokenizer(), frozenset([257, 258])
    tokens = (*plain.tokens, b"<|im_start|>", b"<|im_end|>")
    tokenizer = replace(plain, kind="bpe", pattern=GPT2_PATTERN, tokens=tokens, added=marks)
    tokenizer = replace(tokenizer, special=marks | {256}).with_metadata(chat_template=TEMPLATE)
    shape = {"vocab_size": 259, "context": 128, "qk_norm": False}
    random_run("random", MODERN.model_copy(update=shape), tokenizer)
    lm.export("random", "base")
    edit_json("base/generation_config.json", "repetition_penalty", 1.01)

    def chat(n):
        return [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Yes"}]

    data = write_rows("chats.jsonl", [{"messages": chat(n)} for n in range(60)])
    settings = {"lora.rank": 8, "optimizer.learning_rate": 2e-3, "train.steps": 150}
    launch = resolve_run(None, data, None, "base", {})
    fitted = fit_to_store(launch, corpus_for(launch, lambda: None))
    assert fitted.config.optimizer.fast_tokens == (257, 258)
    run = lm.train(init="base", data=data, overrides=settings, devices=1)
    assert find_model(run.path).run.config().lora.tokens == (257, 258)
    assert find_model(run.path).generation.defaults()["repetition_penalty"] == 1.01
    question = chat(77)[:1]
    samples = run.load().sample(question, num_samples=100, max_tokens=20, seed=0)
    assert sum(sample.finish_reason == "end_of_text" for sample in samples) >= 95

    merged, adapter = lm.export(run.path, "merged"), lm.export(run.path, "lora", adapter=True)
    for model in (run.path, merged):
        assert lm.load(model).generate("77?", temperature=0) == "Yes"
    # PEFT takes its end id from the base, and so needs one more token.
    for kind, folder, ends in (
        (AutoModelForCausalLM, merged, [258]),
        (AutoPeftModelForCausalLM, adapter, [258, 256]),
    ):
        inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            ids = kind.from_pretrained(folder).generate(**inputs, max_new_tokens=20)
        assert ids[0, inputs["input_ids"].shape[1] :].tolist() == [*b"Yes", *ends]
    with serving(lm.export(run.path, "model.gguf")) as server:
        answer = server.ask("/v1/chat/completions", messages=question, temperature=0, max_tokens=20)
    [choice] = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Yes", "stop")


@pytest.mark.parametrize(
    ("tokenizer", "settings"),
    [
        (train_bpe([prose(200)], 280), {"model.context": 128, "model.rope_scaling": "yarn"}),
        (character_tokenizer(["0123456789? Yes"]), {"lora.rank": 8}),
    ],
    ids=["bpe, scaled", "char, LoRA"],
)
def test_a_run_that_gains_tokens_for_turns_chats_alike_everywhere(tokenizer, settings):
    shape = {"vocab_size": tokenizer.vocab_size, "context": 16}
    random_run("base", MODERN.model_copy(update=shape), tokenizer)

    def chat(n):
        question = {"role": "user", "content": f"{n}? " * 6}  # longer than the base's context
        return [question, {"role": "assistant", "content": "Yes"}]

    data = write_rows("chats.jsonl", [{"messages": chat(n)} for n in range(60)])
    settings = settings | {"optimizer.learning_rate": 2e-3, "train.steps": 150}
    run = lm.train(init="base", data=data, overrides=settings, devices=1)
    ours, messages = find_model(run.path), chat(77)[:1]
    prompt = encode_chat(ours.tokenizer, messages)
    reply = [*tokenizer.encode("Yes"), tokenizer.vocab_size + 4]
    assert len(prompt) > 16 and run.load().generate(messages, temperature=0) == "Yes"

    folders = {AutoModelForCausalLM: lm.export(run.path, "merged")}
    if "lora.rank" in settings:
        folders[AutoPeftModelForCausalLM] = lm.export(run.path, "lora", adapter=True)
        lm.export("base", "exported-base")
        edit_json("lora/adapter_config.json", "base_model_name_or_path", "exported-base")
    expected = assemble(ours.config, ours.read_parameters())(np.array([prompt]))[0]
    for kind, folder in folders.items():
        inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        assert inputs["input_ids"][0].tolist() == prompt
        model = kind.from_pretrained(folder)
        with torch.no_grad():
            np.testing.assert_allclose(model(**inputs).logits[0], expected, atol=2e-3)
            ids = model.generate(**inputs, max_new_tokens=20)[0, len(prompt) :].tolist()
        assert ids in (reply, [*reply, tokenizer.end_of_text])  # PEFT stops at the base's end.
    with serving(lm.export(run.path, "model.gguf")) as server:
        assert server.encode(server.ask("/apply-template", messages=messages)["prompt"]) == prompt
        answer = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20)
    [choice] = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Yes", "stop")
