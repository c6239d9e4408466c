"""An encoder-decoder among language models. It was trained to translate, and does nothing else."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lm.errors import UserError
from lm.evaluation.datasets import Benchmark
from lm.evaluation.results import Result
from lm.evaluation.task import Task

SETTING = "supervised"
DEFAULT_TASKS = ("wmt14_fr_en",)


class NoTranslation(UserError):
    """A task that an encoder-decoder cannot take."""


def check_tasks(tasks: Sequence[Task[Any, Any]]) -> None:
    if others := [task.name for task in tasks if not task.is_translation]:
        raise NoTranslation(
            f"An encoder-decoder only translates, so it cannot take {', '.join(others)}. Choose "
            "wmt14_fr_en or wmt14_en_fr, or for your own pairs, use `lm score --generate`."
        )


def for_translator(benchmark: Benchmark) -> Benchmark:
    """The same rows, with no solved examples and no prompt but the model's own."""
    protocol = {
        "prompt": "the source alone, put as in training",
        "decoding": "greedy, to the end token",
        "shots": 0,
        "setting": SETTING,
    }
    cases = [replace(case, shots=()) for case in benchmark.cases]
    return replace(benchmark, cases=cases, protocol=benchmark.protocol | protocol)


def is_supervised(result: Result) -> bool:
    return bool(result["protocol"].get("setting") == SETTING)
