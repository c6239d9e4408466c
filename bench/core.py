"""CORE as whole processes, beside nanochat's own evaluator: each row's verdict, and the time."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.contest import Contest, Disagreement, Lap
from bench.decoding import PEER_ENVIRONMENT
from bench.workbench import Workbench
from lm.evaluation.core.suite import CORE, CORE_TASKS
from lm.evaluation.core.tasks import CoreChoice, CoreExact, CoreSchema
from lm.exchange.hf.weight_files import download_weights

MODEL = "distilgpt2"
ROWS = 20
_TASK_TYPES = {CoreChoice: "multiple_choice", CoreSchema: "schema", CoreExact: "language_modeling"}
Verdicts = dict[str, list[bool]]  # by task


def core(bench: Workbench) -> Iterator[Contest]:
    data = bench.input(CORE)
    tasks = [CORE_TASKS["core/copa"]] if bench.toy else list(CORE_TASKS.values())
    names = tasks[0].name if bench.toy else CORE
    model = download_weights(MODEL)
    warm_cache = str(bench.folder())

    def ours(is_warm: bool, round_number: int) -> Lap:
        """The first round's cold start leaves its compiled programs for the warm ones."""
        cache = warm_cache if is_warm or round_number == 0 else str(bench.folder())
        out = bench.folder()
        flags = ["--tasks", names, "--limit", ROWS, "--data-dir", data.parent, "--out", out]
        command = bench.our_python, "-m", "lm", "zeroshot", MODEL, *flags
        done = bench.run(*command, env={"LM_CACHE": cache})
        verdicts = {}
        for task in tasks:
            lines = (out / "predictions" / MODEL / f"{task.name}.jsonl").read_bytes().splitlines()
            verdicts[task.name] = [json.loads(line)["correct"] for line in lines]
        return Lap(done.seconds, done.peak_bytes, verdicts)

    def theirs(_round: int) -> Lap:
        described = [
            {
                "label": task.name,
                "path": data / task.file.path,
                "task_type": _TASK_TYPES[type(task)],
                "num_fewshot": task.default_shots,
                "continuation_delimiter": task.delimiter,
            }
            for task in tasks
        ]
        job: dict[str, Any] = {"model": model, "tasks": described, "rows": ROWS}
        evaluator = bench.nanochat_checkout() / "nanochat" / "core_eval.py"
        done = bench.worker("torch_core.verdicts", PEER_ENVIRONMENT, evaluator=evaluator, **job)
        verdicts = {name: found["right"] for name, found in done.answer.items()}
        return Lap(done.seconds, done.peak_bytes, verdicts)

    yield Contest(
        f"CORE: {MODEL} on {ROWS} rows of each task, compilation included",
        {
            "lm": partial(ours, False),
            "lm, with a warm compilation cache": partial(ours, True),
            "nanochat": theirs,
        },
        same_verdicts,
    )


def same_verdicts(ours: list[Verdicts], theirs: list[Verdicts]) -> str:
    """A check that every row of every round has the same verdict."""
    for mine, peers in zip(ours, theirs, strict=True):
        if unlike := sorted(name for name in mine | peers if mine.get(name) != peers.get(name)):
            raise Disagreement(f"The verdicts differ on {', '.join(unlike)}.")
    verdicts = [verdict for rows in ours[0].values() for verdict in rows]
    return f"all {len(verdicts):,} verdicts are the same, and {sum(verdicts):,} of them are right"
