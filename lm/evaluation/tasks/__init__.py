"""The built-in tasks, by name."""

from pathlib import Path
from typing import Any

from lm.errors import UserError, suggest
from lm.evaluation.task import Task
from lm.evaluation.tasks.answering import CoQA, NaturalQuestions
from lm.evaluation.tasks.choice import ArcEasy, HellaSwag, Piqa, Winograd
from lm.evaluation.tasks.custom import read_task
from lm.evaluation.tasks.language import Lambada, WikiText
from lm.evaluation.tasks.summarization import CnnDailyMail
from lm.evaluation.tasks.translation import Translation

_ALL: tuple[Task[Any, Any], ...] = (
    CoQA(),
    Translation("fr", "en"),
    CnnDailyMail(),
    NaturalQuestions(),
    Lambada(),
    Translation("en", "fr"),
    WikiText(),
    Winograd(),
    Piqa(),
    ArcEasy(),
    HellaSwag(),
)
BUILT_IN = {task.name: task for task in _ALL}
PAPER_TASKS = ("coqa", "wmt14_fr_en", "cnn_dailymail", "nq_open")
DEMO_TASKS = (*PAPER_TASKS, "lambada")


def find_task(name: str | Path) -> Task[Any, Any]:
    """A built-in task, or the one that a TOML file defines."""
    if str(name) in BUILT_IN:
        return BUILT_IN[str(name)]
    path = Path(name).expanduser()
    if path.suffix.lower() != ".toml":
        raise UserError(
            f"There is no task {name}. {suggest(str(name), BUILT_IN)} Your own is a .toml file."
        )
    if not path.is_file():
        raise UserError(f"The task file {name} does not exist.")
    task = read_task(path)
    if task.name.lower() in BUILT_IN:
        raise UserError(f'{path}: {task.name} is a built-in task. Set another, with name = "...".')
    return task
