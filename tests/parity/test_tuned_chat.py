"""A base model that LoRA teaches to chat gives the same reply, and stops, wherever it goes."""

from dataclasses import replace

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm.exchange.models import find_model
from lm.tokenizer.bpe import byte_tokenizer
from lm.tokenizer.bytelevel import GPT2_PATTERN
from lm.training.setup.corpus import corpus_for
from lm.training.setup.fitting import fit_to_store
from lm.training.setup.resolve import resolve_run
from tests.helpers import MODERN, edit_json, random_run, write_rows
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
