"""LoRA against PEFT, and examples against Transformers' tokens and loss."""

from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm.data.packing import Packed
from lm.exchange.hf.families import nearest_family
from lm.exchange.models import find_base
from lm.model.layers import NO_DROPOUT
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.forward import TrainingForward
from tests.helpers import (
    GPT2,
    MODERN,
    causal_batch,
    make_parallel,
    prepare,
    prose,
    random_run,
    write,
    write_rows,
)

SHAPES = {"gpt2": GPT2, "qwen3": MODERN, "llama": MODERN.model_copy(update={"qk_norm": False})}


@pytest.mark.parametrize(
    ("targets", "tokens"), [("query,key,value,output,gate,up,down", ""), ("query,value", "32,101")]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_peft_gets_the_adapters_logits_and_gradients(shape, targets, tokens):
    random_run("random", SHAPES[shape], byte_tokenizer())
    lm.export("random", "base")
    settings = {
        "lora.rank": 3,
        "lora.targets": targets,
        "lora.tokens": tokens,
        "train.steps": 3,
        "train.sequence_length": 16,
    }
    settings |= {"optimizer.learning_rate": 3e-3, "optimizer.warmup_steps": 0}
    lm.train(init="base", data=write("a.txt", prose(300)), out="run", overrides=settings, devices=1)
    lm.export("run", "adapter", adapter=True)
    lm.export("run", "merged")
    ids = np.random.default_rng(0).integers(257, size=(2, 17))
    base, merged = map(AutoModelForCausalLM.from_pretrained, ("base", "merged"))
    ids[:, 3:5] = 32, 101
    inputs = torch.tensor(ids)
    with torch.no_grad():
        before, expected = base(inputs).logits, merged(inputs).logits
        found = AutoPeftModelForCausalLM.from_pretrained("adapter")(inputs).logits
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert (before - expected).abs().max() > 0.1

    theirs = PeftModel.from_pretrained(base, "adapter", is_trainable=True).eval()
    (loss := theirs(inputs, labels=inputs).loss).backward()
    run = RunFolder(Path("run"))
    config, frozen = run.config(), find_base(run).read_parameters()
    context, batch = make_parallel(config).context, causal_batch(ids, np.ones((2, 16), bool))

    def mean_loss(adapters):
        model = TrainingForward(context, frozen | adapters)
        return context.objective.summed_loss(model, batch, NO_DROPOUT).total / 32

    ours, gradients = jax.value_and_grad(mean_loss)(run.load_parameters()[1])
    assert ours == pytest.approx(loss.item(), abs=1e-5)
    architecture, compared = nearest_family(config.model), 0
    for name, module in theirs.named_modules():
        if hasattr(module, "lora_A"):
            depth, inner = name.split(f".{architecture.blocks}.")[1].split(".", 1)
            layers = [f"blocks.{depth}.{part}" for part in architecture.inner[inner]]
            a, b = (m["default"].weight.grad.numpy().T for m in (module.lora_A, module.lora_B))
            for n, layer in enumerate(each for each in layers if f"{each}.lora_a" in gradients):
                own_b = np.split(b, len(layers), axis=1)[layers.index(layer)]
                np.testing.assert_allclose(
                    gradients[f"{layer}.lora_a"], a[:, 3 * n :][:, :3], atol=2e-5
                )
                np.testing.assert_allclose(
                    gradients[f"{layer}.lora_b"], own_b[3 * n :][:3], atol=2e-5
                )
                compared += 2
    for name, rows in theirs.named_parameters():
        if "trainable_tokens_delta" in name and not config.model.embedding_norm:
            table = "head" if "lm_head" in name else "tokens"
            np.testing.assert_allclose(gradients[f"{table}.lora_rows"], rows.grad, atol=2e-5)
            compared += 1
    assert compared == len(gradients)


def test_peft_gets_the_mean_of_several_checkpoints_adapters():
    random_run("random", GPT2, byte_tokenizer())
    lm.export("random", "base")
    settings = {"lora.rank": 2, "lora.targets": "query,value,down", "lora.tokens": "32,101"}
    settings |= {"train.steps": 3, "train.sequence_length": 16, "optimizer.warmup_steps": 0}
    settings |= {"optimizer.learning_rate": 0.01, "checkpoint.every": 1, "checkpoint.keep": 3}
    lm.train(init="base", data=write("a.txt", prose(300)), out="run", overrides=settings, devices=1)

    def merged_by_peft(name, folder, **options):
        lm.export(name, folder, adapter=True, **options)
        base = AutoModelForCausalLM.from_pretrained("base")
        return PeftModel.from_pretrained(base, folder).merge_and_unload().state_dict()

    each = [merged_by_peft(f"run/checkpoints/{step}", f"at-{step}") for step in (1, 2, 3)]
    for name, found in merged_by_peft("run", "mean", average=3).items():
        expected = torch.stack([weights[name] for weights in each]).mean(0)
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)


def test_a_conversation_has_transformers_tokens_and_its_loss_on_the_assistants_turns():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    said = ["Name a colour.", "Blue.", "Another, in French?", "Rouge, ou bien «vert»."]
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    store = prepare(write_rows("a.jsonl", [{"messages": chat}]), tokenizer=name, answers_only=True)
    record = Packed(store.train, store.train_marks, 999, "").record(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(chat, return_dict=False)[:-1]  # less the last newline
    assert record.tokens.tolist() == ids
    replies = [tokenizer.decode(ids[start:end]) for start, end in record.answers()]
    assert replies == [f"{text}<|im_end|>" for text in said[1::2]]
    labels = torch.tensor(np.where(record.marks == 1, ids, -100))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model(torch.tensor([ids]), labels=labels[None]).loss.item()
    assert lm.score(name, "a.jsonl")["loss"] == pytest.approx(expected, abs=1e-3)
