"""Transformers' `generate`, and lm-evaluation-harness's scoring, in float32 on the CPU."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.search import climb
from bench.workers import serve

Prompts = list[list[int]]


class Generator:
    def __init__(self, model: str, to_newline: bool = False):
        self.tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self.to_newline = to_newline
        self.ends = [self.tokenizer.eos_token_id]
        if to_newline:  # Far cheaper than `stop_strings`. Ċ is a byte-level BPE's newline.
            self.ends += [n for token, n in self.tokenizer.get_vocab().items() if "Ċ" in token]

    def __call__(self, prompts: Prompts, tokens: int) -> list[str]:
        batch = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        with torch.inference_mode():
            made = self.model.generate(
                **batch,
                max_new_tokens=tokens,
                do_sample=False,
                eos_token_id=self.ends,
                pad_token_id=self.ends[0],
            )
        new = made[:, batch["input_ids"].shape[1] :]
        texts: list[str] = self.tokenizer.batch_decode(new, skip_special_tokens=True)
        return [text.split("\n")[0] for text in texts] if self.to_newline else texts


def decode(model: str, groups: list[list[str]], tokens: int) -> list[dict[str, Any]]:
    generate = Generator(model)
    laps = []
    for prompts in groups:
        ids = generate.tokenizer(prompts)["input_ids"]
        generate(ids, tokens)  # to warm up
        started = time.perf_counter()
        texts = generate(ids, tokens)
        laps.append({"seconds": time.perf_counter() - started, "texts": texts})
    return laps


def first_token(model: str, prompt: str) -> list[str]:
    generate = Generator(model)
    return generate([generate.tokenizer.encode(prompt)], 1)


def _answerer(model: str, tokens: int, to_newline: bool) -> Callable[[list[Any], int], list[Any]]:
    """A function that answers a list of requests, in batches of a given size.

    A request is a prompt's ids. If `tokens` is 0, it is a context and a continuation to score.
    """
    if tokens:
        generate = Generator(model, to_newline)

        def generate_all(prompts: Prompts, batch_size: int) -> list[str]:
            order = sorted(range(len(prompts)), key=lambda n: -len(prompts[n]))
            texts: dict[int, str] = {}
            for start in range(0, len(order), batch_size):
                rows = order[start : start + batch_size]
                texts |= dict(zip(rows, generate([prompts[n] for n in rows], tokens), strict=True))
            return [texts[n].strip() for n in range(len(prompts))]

        return generate_all

    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness = HFLM(model, device="cpu", dtype="float32")

    def score_all(pairs: list[list[str]], batch_size: int) -> list[float]:
        harness.batch_size_per_gpu = batch_size
        requests = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in pairs]
        return [logprob for logprob, _ in harness.loglikelihood(requests, disable_tqdm=True)]

    return score_all


def answer(requests: list[Any], batch_size: int, **kind: Any) -> list[Any]:
    return _answerer(**kind)(requests, batch_size)


def batch_times(requests: list[Any], start: int, sample: int, **kind: Any) -> dict[int, float]:
    """The seconds per request at each batch size that the search tries.

    Each is timed on `sample` requests of about the median length, or on one batch if that is more.
    """
    answer_all = _answerer(**kind)
    ordered = sorted(requests, key=lambda request: len(str(request)))

    def seconds_each(size: float) -> float:
        if size >= 2 * len(ordered) and size != start:
            return math.inf
        count = max(int(size), sample)
        first = max(0, len(ordered) - count) // 2
        some = ordered[first : first + count]
        started = time.perf_counter()
        answer_all(some, int(size))
        return (time.perf_counter() - started) / len(some)

    answer_all(ordered[:1], 1)  # to warm up
    return {int(size): cost for size, cost in sorted(climb(seconds_each, start, least=1).items())}


if __name__ == "__main__":
    serve(decode, first_token, answer, batch_times)
