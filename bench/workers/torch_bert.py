"""BERT in Transformers: fused AdamW, and each batch padded to its longest text."""

import csv
import random
import time
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from bench.workers import serve
from bench.workers.torch_precision import autocast

BATCH = 32


def _update(model: Any, optimizer: Any, **batch: Any) -> float:
    with autocast():
        loss = model(**batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.item())


def classify(
    model_name: str, files: list[str], steps: int, warmup: int, rate: float, seed: int
) -> dict[str, float]:
    """On SST-2's training and validation files. The seconds are those of its steps alone."""
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=2).train()
    tables = []
    for path in files:
        with open(path, encoding="utf-8") as file:
            tables.append(list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)))

    def batch(rows: list[dict[str, str]]) -> dict[str, Any]:
        inputs = tokenizer([row["sentence"] for row in rows], padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([int(row["label"]) for row in rows])}

    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps)
    training, validation = tables
    rows = random.Random(seed).sample(training, BATCH * steps)
    started = time.perf_counter()
    for step in range(steps):
        _update(model, optimizer, **batch(rows[BATCH * step : BATCH * (step + 1)]))
        schedule.step()
    seconds = time.perf_counter() - started

    hits = 0
    held_out = sorted(validation, key=lambda row: len(row["sentence"]))
    with torch.inference_mode():
        for first in range(0, len(held_out), BATCH):
            inputs = batch(held_out[first : first + BATCH])
            hits += int((model.eval()(**inputs).logits.argmax(-1) == inputs["labels"]).sum())
    return {"seconds": seconds, "accuracy": 100 * hits / len(held_out)}


def pretrain(folder: str, batches: str) -> dict[str, Any]:
    """Continues from an export, on batches that are already masked."""
    model = AutoModelForMaskedLM.from_pretrained(folder).train()
    arrays = np.load(batches)
    all_ids = torch.from_numpy(arrays["ids"]).long()
    all_labels = torch.from_numpy(arrays["labels"]).long()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    seconds, losses = [], []
    for ids, labels in zip(all_ids, all_labels, strict=True):
        started = time.perf_counter()
        losses.append(_update(model, optimizer, input_ids=ids, labels=labels))
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds, "loss": losses[0]}


if __name__ == "__main__":
    serve(classify, pretrain)
