"""GPT-2's zero-shot tasks as whole processes, beside Transformers and lm-evaluation-harness."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bench.contest import Contest, Lap, same_texts, within
from bench.decoding import MODEL, PEER_ENVIRONMENT, fetch_model
from bench.workbench import Workbench
from lm.evaluation.datasets import load_benchmarks
from lm.evaluation.prompts import Prompter
from lm.evaluation.task import TaskOptions
from lm.evaluation.tasks import find_task
from lm.exchange.models import find_model
from lm.inference.capacity import distinct_tokens
from lm.inference.requests import GenerationRequest
from lm.model.parameters import parameter_counts


@dataclass(frozen=True)
class TaskJob:
    tasks: tuple[str, ...]
    rows: int  # of each task: three to four minutes of the peer's time on two cores
    batch_size: int  # where the search for the peer's best starts
    sample: int  # how many requests that search times


JOBS = {
    "coqa": TaskJob(("coqa",), 13, 1, 8),
    "nq": TaskJob(("nq_open",), 550, 16, 32),
    "translation": TaskJob(("wmt14_fr_en",), 85, 2, 12),
    "summaries": TaskJob(("cnn_dailymail",), 72, 8, 8),
    "scoring": TaskJob(("lambada", "piqa", "arc_easy"), 330, 8, 64),
}


def contest(name: str, bench: Workbench) -> Iterator[Contest]:
    job = JOBS[name]
    data = bench.input("benchmarks")
    rows = 1 if bench.toy else job.rows
    folder, _ = fetch_model()
    stored = find_model(MODEL)
    prompter = Prompter(stored.tokenizer, stored.config.context)
    options = TaskOptions(greedy=True, baselines=False)
    requests: list[Any] = [
        query.request
        for benchmark in load_benchmarks(list(map(find_task, job.tasks)), options, data, rows)
        for case in benchmark.cases
        for query in benchmark.task.ask(case, prompter)
    ]
    first = requests[0]
    decode = stored.tokenizer.decode
    generates = isinstance(first, GenerationRequest)
    sequences = [request.prompt if generates else request.tokens[:-1] for request in requests]
    prefilled = distinct_tokens(sequences)

    def flops(outputs: list[Any]) -> int:
        """The FLOPs of the blocks' matrix products, if no prefix were computed twice."""
        made = sum(len(stored.tokenizer.encode(text)) for text in outputs) if generates else 0
        return 2 * parameter_counts(stored.config).used_by_a_token * (prefilled + made)

    def ours(_round: int) -> Lap:
        out = bench.folder()
        flags = ["--greedy", "--no-baselines", "--limit", rows, "--data-dir", data, "--out", out]
        done = bench.lm("zeroshot", MODEL, "--tasks", ",".join(job.tasks), *flags, cold=True)
        files = [out / "predictions" / MODEL / f"{task}.jsonl" for task in job.tasks]
        lines = [line for file in files for line in file.read_bytes().splitlines()]
        outputs = [output for line in lines for output in _outputs(json.loads(line))]
        note = f" ({done.programs} programs)"
        return Lap(done.seconds, done.peak_bytes, outputs, flops=flops(outputs), note=note)

    work: dict[str, Any] = {"model": folder, "tokens": 0, "to_newline": False}
    if generates:
        work |= {"requests": sequences, "tokens": first.max_tokens, "to_newline": bool(first.stop)}
    else:
        cuts = [(r.tokens[: -r.scored], r.tokens[-r.scored :]) for r in requests]
        work["requests"] = [list(map(decode, pair)) for pair in cuts]
    batch_size = bench.peer_batch
    if batch_size is None:
        search = work | {"start": job.batch_size, "sample": job.sample}
        times = bench.worker("torch_inference.batch_times", PEER_ENVIRONMENT, **search).answer
        print(f"The peer's seconds a request, by batch size: {times}", file=sys.stderr)
        batch_size = int(min(times, key=times.get))

    def theirs(_round: int) -> Lap:
        done = bench.worker(
            "torch_inference.answer", PEER_ENVIRONMENT, batch_size=batch_size, **work
        )
        return Lap(done.seconds, done.peak_bytes, done.answer, flops=flops(done.answer))

    peer = "Transformers" if generates else "lm-evaluation-harness"
    yield Contest(
        f"{', '.join(job.tasks)}: {rows} rows, {len(requests):,} requests, compilation included",
        {"lm": ours, f"{peer}, batch {batch_size}": theirs},
        same_texts if generates else within(2e-2, "log-probabilities"),
    )


def _outputs(prediction: dict[str, Any]) -> list[Any]:
    """The output for each of a row's requests."""
    if "generations" in prediction:
        return list(prediction["generations"])
    if "generation" in prediction:
        return [prediction["generation"]]
    if "logprobs" in prediction:
        return list(prediction["logprobs"])
    return [prediction["logprob"]]
