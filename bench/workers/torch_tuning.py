"""Fine-tuning on answers with Transformers and PEFT: fused AdamW, and no dropout."""

import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.workers import UNSCORED, Example, serve
from bench.workers.torch_precision import autocast

SEQUENCES_AT_ONCE = 32  # in generation, counting each beam


def _batch(examples: list[Example]) -> dict[str, Any]:
    ids = torch.zeros(len(examples), max(len(tokens) for tokens, _ in examples), dtype=torch.long)
    labels = torch.full_like(ids, UNSCORED)
    for row, (tokens, start) in enumerate(examples):
        ids[row, : len(tokens)] = torch.tensor(tokens)
        labels[row, start : len(tokens)] = ids[row, start : len(tokens)]
    return {"input_ids": ids, "labels": labels}  # Padding at the right needs no mask.


def tune(
    model_name: str,
    probe: list[Example],
    steps: list[list[Example]],
    rates: list[float],
    rank: int,
    alpha: float,
    prompts: list[str],
    beams: int,
    max_tokens: int,
) -> dict[str, Any]:
    """The loss on `probe` is taken before training, and `prompts` are answered after it."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, use_cache=False)
    if rank:
        lora = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear")
        model = get_peft_model(model, lora)
    trained = [parameter for parameter in model.eval().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0, fused=True)
    with torch.no_grad():  # One at a time, so that it sets no peak of memory.
        counts = [len(tokens) - start for tokens, start in probe]
        losses = [float(model(**_batch([example])).loss) for example in probe]
    seconds = []
    for examples, rate in zip(steps, rates, strict=True):
        started = time.perf_counter()
        optimizer.param_groups[0]["lr"] = rate
        with autocast():
            loss = model(**_batch(examples)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    if prompts and rank:
        model = model.merge_and_unload()
    return {
        "loss": sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts),
        "seconds": seconds,
        "texts": _answer(model, model_name, prompts, beams, max_tokens),
    }


def _answer(model: Any, name: str, prompts: list[str], beams: int, max_tokens: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    by_length = sorted(prompts, key=len)
    batch_size = SEQUENCES_AT_ONCE // beams
    texts: dict[str, str] = {}
    options = {"num_beams": beams, "max_new_tokens": max_tokens, "use_cache": True}
    for start in range(0, len(prompts), batch_size):
        some = by_length[start : start + batch_size]
        inputs = tokenizer(some, return_tensors="pt", padding=True)
        made = model.generate(
            **inputs, **options, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        answers = tokenizer.batch_decode(
            made[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )
        texts |= dict(zip(some, answers, strict=True))
    return [texts[prompt].strip() for prompt in prompts]


if __name__ == "__main__":
    serve(tune)
