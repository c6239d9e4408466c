"""Fine-tuning on prompts and answers, beside Transformers with PEFT."""

import random
import re
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.contest import Contest, Lap, table, within
from bench.workbench import TUNED_ALLOCATOR, Finished, Workbench
from bench.workers import Example
from lm.data.batches import Batches
from lm.data.store.manifest import open_store
from lm.data.token_records import ANSWER, START
from lm.evaluation.measures import paired_interval
from lm.evaluation.metrics import translation_measures
from lm.objectives import objective_of
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics

E2E, DOLLY = "supervised/e2e", "supervised/dolly"
MODEL, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
DESCRIBE = ("--prompt", r"{mr}\n", "--answer", "{references}")
INSTRUCT = ("--prompt", r"{instruction}\n{context}\nAnswer:", "--answer", " {response}")
SHORT_ROWS = ("train.sequence_length=128", "train.batch_size=4")  # No E2E example needs more.
NO_PAUSES = ("train.patience=0", "train.eval_every=0", "train.final_eval_tokens=2048")
TIMED_STEPS, WARM_UP, E2E_STEPS, DOLLY_STEPS, BEAMS = 23, 3, 300, 40, 4


def _train(bench: Workbench, model: str, data: str, *more: object) -> tuple[RunFolder, Finished]:
    files, run = bench.input(data), RunFolder(bench.folder() / "run")
    sources = ("--data", files / "train.jsonl", "--val", files / "validation.jsonl")
    command = ("train", "instruct", "--init", model, *sources, "--out", run.path)
    return run, bench.lm(*command, *more, cold=True)


def _examples_by_step(run: RunFolder) -> list[list[Example]]:
    def unpacked(rows: Sequence[Any], _: object) -> dict[str, Any]:
        tokens, marks = (np.concatenate([row[key] for row in rows]) for key in ("tokens", "marks"))
        cuts = np.flatnonzero(marks == START)[1:]
        pairs = zip(np.split(tokens, cuts), np.split(marks, cuts), strict=True)
        return {"examples": [(ids.tolist(), int(np.argmax(own == ANSWER))) for ids, own in pairs]}

    config, store = run.config(), open_store(Path(run.record().corpus["store"]))
    rows = objective_of(config).datasets(store).training
    batches = Batches(rows, unpacked, config.train.batch_size, config.train.seed)
    return [batches.for_step(step)["examples"] for step in range(1, config.train.steps + 1)]


def _peer(bench: Workbench, run: RunFolder, steps: list[list[Example]], **asked: Any) -> Finished:
    config = run.config()
    multiplier = config.optimizer.lora_multiplier if config.lora.rank else 1
    return bench.worker(
        "torch_tuning.tune",
        TUNED_ALLOCATOR,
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
        contestants = {
            "lm": partial(_our_lap, bench, rank, runs),
            "Transformers" + " with PEFT" * bool(rank): partial(_their_lap, bench, runs),
        }
        check = within(1e-3, "losses of the first step")
        yield Contest(f"distilgpt2 on E2E, {title}", contestants, check, "Examples a second")


def _our_lap(bench: Workbench, rank: int, runs: list[RunFolder], _: int) -> Lap:
    settings = (*SHORT_ROWS, *NO_PAUSES, f"lora.rank={rank}", f"train.steps={TIMED_STEPS}")
    run, done = _train(bench, MODEL, E2E, *DESCRIBE, *settings)
    runs.append(run)
    rows, size = list(read_metrics(run.metrics)), run.config().tokens_per_step
    seconds = sum(size / row["tokens_per_second"] for row in rows[WARM_UP:])
    count = sum(map(len, _examples_by_step(run)[WARM_UP:]))
    return Lap(seconds, done.peak_bytes, [rows[0]["loss"]], count)


def _their_lap(bench: Workbench, runs: list[RunFolder], _: int) -> Lap:
    """The same examples in as many steps, sorted so that it pads as little as it can."""
    ours = _examples_by_step(runs[0])
    timed = sorted((each for step in ours[WARM_UP:] for each in step), key=lambda e: len(e[0]))
    cuts = np.array_split(np.arange(len(timed)), TIMED_STEPS - WARM_UP)
    grouped = [[timed[n] for n in cut] for cut in cuts]
    random.Random(0).shuffle(grouped)
    done = _peer(bench, runs[0], [*grouped[:WARM_UP], *grouped])
    seconds = sum(done.answer["seconds"][WARM_UP:])
    return Lap(seconds, done.peak_bytes, [done.answer["loss"]], len(timed))


def e2e(bench: Workbench, rounds: int) -> str:
    """One run each. The peer gets each step's very examples and rate."""
    settings = (*SHORT_ROWS, *NO_PAUSES, "lora.rank=8", f"train.steps={E2E_STEPS}")
    run, trained = _train(bench, MODEL, E2E, *DESCRIBE, *settings)
    test = bench.input(E2E) / "test.jsonl"
    scored = bench.lm("score", run.path, test, "--generate", "--beams", BEAMS, "--json")
    prompts, ours, references = (
        [each[key] for each in scored.answer["generations"]]
        for key in ("prompt", "generation", "references")
    )
    limit = int(re.findall(r"\d+", scored.answer["protocol"]["decoding"])[-1])
    steps = _examples_by_step(run)
    peer = _peer(bench, run, steps, prompts=prompts, beams=BEAMS, max_tokens=limit)
    first_loss = next(read_metrics(run.metrics))["loss"]
    check = within(1e-3, "losses of the first step")([[first_loss]], [[peer.answer["loss"]]])
    bleus = [translation_measures(t, references)["bleu"] for t in (ours, peer.answer["texts"])]
    times = [
        (trained.seconds, scored.seconds),
        (t := sum(peer.answer["seconds"]), peer.seconds - t),
    ]
    rows = [
        [
            name,
            "{:.1f} ({:.1f} to {:.1f})".format(bleu.value, *bleu.interval()),
            *map(round, seconds),
        ]
        for name, bleu, seconds in zip(("lm", "Transformers with PEFT"), bleus, times, strict=True)
    ]
    return (
        table(
            ["", "BLEU (95% interval)", "Seconds to train, as batched here", "Seconds to answer"],
            rows,
        )
        + f"\n\n- {sum(map(len, steps)):,} examples in {E2E_STEPS} steps; {check}"
        + "\n- lm less the peer: {:.1f} to {:.1f}".format(*paired_interval(*bleus))
    )


def dolly(bench: Workbench, rounds: int) -> str:
    """SmolLM2-135M before and after, on answers that it was not trained on."""
    held_out, rows = bench.input(DOLLY) / "validation.jsonl", []
    settings = (*NO_PAUSES, f"train.steps={DOLLY_STEPS}")
    short = ("train.sequence_length=512", "--skip-broken")  # Longer examples are left out.
    run, _ = _train(bench, SMOL, DOLLY, *INSTRUCT, *settings, *short, "lora.rank=8")
    for name, model in (("Before", SMOL), ("With LoRA of rank 8", run.path)):
        command = ("score", model, held_out, *INSTRUCT, "--json")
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
