"""Fine-tuning on prompts and answers, beside Transformers with PEFT."""

import random
import re
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.contest import Contest, Lap, table, with_interval, within
from bench.workbench import TUNED_ALLOCATOR, Finished, Workbench, peer_environments
from bench.workers import Example
from lm.data.batches import Batches
from lm.data.store.manifest import open_store
from lm.data.token_records import ANSWER, START
from lm.evaluation.measures import paired_interval
from lm.evaluation.metrics import translation_measures
from lm.objectives import objective_of
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics

E2E = "supervised/e2e"
DOLLY = "supervised/dolly"
DISTILGPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
E2E_TEMPLATES = ("--prompt", r"{mr}\n", "--answer", "{references}")
DOLLY_TEMPLATES = ("--prompt", r"{instruction}\n{context}\nAnswer:", "--answer", " {response}")
SHORT_ROWS = ("train.sequence_length=128", "train.batch_size=4")  # No E2E example needs more.
NO_PAUSES = ("train.patience=0", "train.eval_every=0", "train.final_eval_tokens=2048")
TIMED_STEPS = 23
WARM_UP = 3  # steps that are not timed
E2E_STEPS = 300
DOLLY_STEPS = 40
BEAMS = 4


def _train(bench: Workbench, model: str, data: str, *more: object) -> tuple[RunFolder, Finished]:
    files = bench.input(data)
    run = RunFolder(bench.folder() / "run")
    sources = ("--data", files / "train.jsonl", "--val", files / "validation.jsonl")
    command = ("train", "instruct", "--init", model, *sources, "--out", run.path)
    return run, bench.lm(*command, *more, cold=True)


def _examples_by_step(run: RunFolder) -> list[list[Example]]:
    def unpacked(rows: Sequence[Any], _: object) -> dict[str, Any]:
        tokens = np.concatenate([row["tokens"] for row in rows])
        marks = np.concatenate([row["marks"] for row in rows])
        cuts = np.flatnonzero(marks == START)[1:]
        pairs = zip(np.split(tokens, cuts), np.split(marks, cuts), strict=True)
        return {"examples": [(ids.tolist(), int(np.argmax(own == ANSWER))) for ids, own in pairs]}

    config = run.config()
    store = open_store(Path(run.record().corpus["store"]))
    rows = objective_of(config).datasets(store).training
    batches = Batches(rows, unpacked, config.train.batch_size, config.train.seed)
    return [batches.for_step(step)["examples"] for step in range(1, config.train.steps + 1)]


def _peer(
    bench: Workbench, run: RunFolder, steps: list[list[Example]], env: dict[str, str], **asked: Any
) -> Finished:
    config = run.config()
    multiplier = config.optimizer.lora_multiplier if config.lora.rank else 1
    return bench.worker(
        "torch_tuning.tune",
        env,
        model_name=config.train.init,
        probe=_examples_by_step(run)[0],
        steps=steps,
        rates=[multiplier * row["learning_rate"] for row in read_metrics(run.metrics)],
        rank=config.lora.rank,
        alpha=config.lora.alpha,
        **{"prompts": [], "beams": 1, "max_tokens": 1} | asked,
    )


def speed(bench: Workbench) -> Iterator[Contest]:
    for title, rank in (("with LoRA of rank 8", 8), ("all weights", 0)):
        runs: list[RunFolder] = []
        peer = "Transformers with PEFT" if rank else "Transformers"
        contestants = {"lm": partial(_our_lap, bench, rank, runs)}
        for way, env in peer_environments().items():
            contestants[f"{peer} {way}"] = partial(_their_lap, bench, runs, env)
        check = within(1e-3, "losses of the first step")
        yield Contest(f"distilgpt2 on E2E, {title}", contestants, check, "Examples a second")


def _our_lap(bench: Workbench, rank: int, runs: list[RunFolder], _round: int) -> Lap:
    settings = (*SHORT_ROWS, *NO_PAUSES, f"lora.rank={rank}", f"train.steps={TIMED_STEPS}")
    run, done = _train(bench, DISTILGPT2, E2E, *E2E_TEMPLATES, *settings)
    runs.append(run)
    rows = list(read_metrics(run.metrics))
    tokens = run.config().tokens_per_step
    seconds = sum(tokens / row["tokens_per_second"] for row in rows[WARM_UP:])
    count = sum(map(len, _examples_by_step(run)[WARM_UP:]))
    return Lap(seconds, done.peak_bytes, [rows[0]["loss"]], count)


def _their_lap(bench: Workbench, runs: list[RunFolder], env: dict[str, str], _round: int) -> Lap:
    """The same examples in as many steps, sorted so that it pads as little as it can."""
    ours = _examples_by_step(runs[0])
    timed = [example for step in ours[WARM_UP:] for example in step]
    timed.sort(key=lambda example: len(example[0]))
    cuts = np.array_split(np.arange(len(timed)), TIMED_STEPS - WARM_UP)
    grouped = [[timed[n] for n in cut] for cut in cuts]
    random.Random(0).shuffle(grouped)
    done = _peer(bench, runs[0], [*grouped[:WARM_UP], *grouped], env)
    seconds = sum(done.answer["seconds"][WARM_UP:])
    return Lap(seconds, done.peak_bytes, [done.answer["loss"]], len(timed))


def e2e(bench: Workbench, rounds: int) -> str:
    """One run each. At every step, the peer gets the same examples and learning rate as lm."""
    settings = (*SHORT_ROWS, *NO_PAUSES, "lora.rank=8", f"train.steps={E2E_STEPS}")
    run, trained = _train(bench, DISTILGPT2, E2E, *E2E_TEMPLATES, *settings)
    test = bench.input(E2E) / "test.jsonl"
    scored = bench.lm("score", run.path, test, "--generate", "--beams", BEAMS, "--json")
    generations = scored.answer["generations"]
    prompts = [each["prompt"] for each in generations]
    references = [each["references"] for each in generations]
    # The protocol ends with the longest answer allowed, as in "4 beams, up to 80 tokens".
    limit = int(re.findall(r"\d+", scored.answer["protocol"]["decoding"])[-1])
    steps = _examples_by_step(run)
    peer = _peer(bench, run, steps, TUNED_ALLOCATOR, prompts=prompts, beams=BEAMS, max_tokens=limit)
    first_loss = next(read_metrics(run.metrics))["loss"]
    check = within(1e-3, "losses of the first step")([[first_loss]], [[peer.answer["loss"]]])
    our_texts = [each["generation"] for each in generations]
    our_bleu = translation_measures(our_texts, references)["bleu"]
    their_bleu = translation_measures(peer.answer["texts"], references)["bleu"]
    their_training = sum(peer.answer["seconds"])
    results = [
        ("lm", our_bleu, trained.seconds, scored.seconds),
        ("Transformers with PEFT", their_bleu, their_training, peer.seconds - their_training),
    ]
    rows = [
        [name, with_interval(bleu.value, bleu.interval()), round(training), round(answering)]
        for name, bleu, training, answering in results
    ]
    headings = ["", "BLEU (95% interval)", "Seconds to train, as batched here", "Seconds to answer"]
    low, high = paired_interval(our_bleu, their_bleu)
    return (
        f"{table(headings, rows)}\n\n"
        f"- {sum(map(len, steps)):,} examples in {E2E_STEPS} steps; {check}\n"
        f"- lm less the peer: {low:.1f} to {high:.1f}"
    )


def dolly(bench: Workbench, rounds: int) -> str:
    """SmolLM2-135M before and after, on answers that it was not trained on."""
    held_out = bench.input(DOLLY) / "validation.jsonl"
    settings = (*NO_PAUSES, f"train.steps={DOLLY_STEPS}")
    short = ("train.sequence_length=512", "--skip-broken")  # Longer examples are left out.
    run, _ = _train(bench, SMOL, DOLLY, *DOLLY_TEMPLATES, *settings, *short, "lora.rank=8")
    rows = []
    for name, model in (("Before", SMOL), ("With LoRA of rank 8", run.path)):
        command = ("score", model, held_out, *DOLLY_TEMPLATES, "--json")
        whole = bench.lm(*command).answer
        some = bench.lm(*command, "--generate", "--max-tokens", 200, "--limit", 48).answer
        words = statistics.median(len(each["generation"].split()) for each in some["generations"])
        rows.append(
            [
                name,
                "{:.3f} ({:.2f} to {:.2f})".format(whole["loss"], *whole["intervals"]["loss"]),
                "{:.0f}% ({:.0f} to {:.0f})".format(some["ended"], *some["intervals"]["ended"]),
                words,
            ]
        )
    return table(["", "Loss on all answers", "Of 48 answers, those that end", "Median words"], rows)
