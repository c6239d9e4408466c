"""Transformers' Marian from random weights: float32, fused AdamW, and batches grouped by length."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import MarianConfig, MarianMTModel

from bench.workers import UNSCORED, serve
from bench.workers.torch_precision import autocast

PAD = 0
END = 1
VOCABULARY = 4096
STEPS = 2270
WARM_UP = 300
BATCH = 128
RATE = 3e-3
TEST_BATCH = 32
BATCHES_SORTED = 50  # as in the Trainer's own grouping
Pair = tuple[list[int], list[int]]


def _model() -> Any:
    shape = {"layers": 3, "attention_heads": 4, "ffn_dim": 512}
    config = MarianConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in shape.items()},
        vocab_size=VOCABULARY,
        d_model=128,
        max_position_embeddings=256,
        activation_function="relu",
        scale_embedding=True,
        dropout=0.1,
        pad_token_id=PAD,
        decoder_start_token_id=PAD,
        eos_token_id=END,
        forced_eos_token_id=None,
    )
    return MarianMTModel(config)


def _padded(rows: list[list[int]], value: int) -> Any:
    return torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row) for row in rows], batch_first=True, padding_value=value
    )


def _batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    generator = random.Random(0)
    span = BATCH * BATCHES_SORTED
    while True:
        order = generator.sample(pairs, len(pairs))
        batches = []
        for start in range(0, len(order), span):
            some = sorted(order[start : start + span], key=lambda pair: tuple(map(len, pair)))
            batches += [some[n : n + BATCH] for n in range(0, len(some), BATCH)]
        yield from generator.sample(batches, len(batches))


def learn(training: list[str], test: str, beams: int) -> dict[str, Any]:
    torch.manual_seed(0)
    tokenizer = ByteLevelBPETokenizer()
    model = _model()
    tokenizer.train(training, VOCABULARY, show_progress=False, special_tokens=["<pad>", "</s>"])

    def encode(path: str) -> list[list[int]]:
        lines = [line.strip() for line in Path(path).read_text("utf-8").splitlines()]
        return [[*each.ids, END] for each in tokenizer.encode_batch(lines)]

    pairs = list(zip(encode(training[0]), encode(training[1]), strict=True))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    started = time.perf_counter()
    for step, batch in zip(range(STEPS), _batches(pairs), strict=False):
        share = min((step + 1) / WARM_UP, (STEPS - step) / (STEPS - WARM_UP))
        optimizer.param_groups[0]["lr"] = RATE * share
        source = _padded([ids for ids, _ in batch], PAD)
        labels = _padded([ids for _, ids in batch], UNSCORED)
        inputs = model.prepare_decoder_input_ids_from_labels(labels)
        with autocast():
            logits = model(source, source != PAD, inputs, use_cache=False).logits.flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, labels.flatten(), label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    trained = time.perf_counter()

    sources = encode(test)
    texts: dict[int, str] = {}
    by_length = sorted(range(len(sources)), key=lambda n: len(sources[n]))
    for start in range(0, len(sources), TEST_BATCH):
        rows = by_length[start : start + TEST_BATCH]
        source = _padded([sources[n] for n in rows], PAD)
        options = {"attention_mask": source != PAD, "num_beams": beams, "max_new_tokens": 100}
        made = model.eval().generate(source, **options).tolist()
        texts |= zip(rows, tokenizer.decode_batch(made), strict=True)
    return {
        "texts": [texts[n].strip() for n in range(len(sources))],
        "seconds": [trained - started, time.perf_counter() - trained],
    }


if __name__ == "__main__":
    serve(learn)
