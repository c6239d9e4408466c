"""The tasks by name: lm's own, and those of plug-ins."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm.errors import UserError, suggest
from lm.evaluation.core.aggregate import CoreAggregate
from lm.evaluation.core.suite import CORE, CORE_TASKS
from lm.evaluation.task import Task, TaskData
from lm.evaluation.tasks.answering import CoQA, NaturalQuestions
from lm.evaluation.tasks.choice import ArcEasy, HellaSwag, Piqa, Winograd
from lm.evaluation.tasks.custom import read_task
from lm.evaluation.tasks.language import Lambada, WikiText
from lm.evaluation.tasks.summarization import CnnDailyMail
from lm.evaluation.tasks.translation import Translation
from lm.registry import Registry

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
# A run does not need the tasks that it was scored on, since each launch names its own.
TASKS: Registry[Task[Any, Any]] = Registry(
    "task", "log.tasks", {**BUILT_IN, CORE: CoreAggregate()}, names_in=lambda _: ()
)
PAPER_TASKS = ("coqa", "wmt14_fr_en", "cnn_dailymail", "nq_open")
DEMO_TASKS = (*PAPER_TASKS, "lambada")


def register_task(name: str, task: Task[Any, Any]) -> None:
    """For a plug-in."""
    if not isinstance(getattr(task, "data", None), TaskData | Path):
        raise UserError(f"The task {name} must set `data` to a TaskData, or to a table's Path.")
    columns = getattr(task, "columns", None)
    if not columns or isinstance(columns, str):
        raise UserError(f'The task {name} must list the `columns` that it reads, as in ("text",).')
    if getattr(task, "name", name) != name and task.name not in TASKS:  # It may be inherited.
        raise UserError(f"The task {name} also has the name {task.name}. Remove its `name`.")
    TASKS.register(name, task)
    task.name = name
    task.plugin_code = TASKS.code_of(name)


def find_tasks(names: Sequence[str]) -> list[Task[Any, Any]]:
    """`core` stands for its tasks, and then their aggregate."""
    expanded = [
        each for name in names for each in ([*CORE_TASKS, CORE] if name == CORE else [name])
    ]
    tasks = [find_task(name) for name in dict.fromkeys(expanded)]
    distinct = {task.name.lower() for task in tasks}
    if not tasks or len(distinct) < len(tasks):
        raise UserError("Name at least one task, and give each a name of its own.")
    return tasks


def find_task(name: str | Path) -> Task[Any, Any]:
    """One that has a name, or the one that a TOML file defines."""
    if str(name) in TASKS:
        return TASKS[str(name)]
    if str(name) in CORE_TASKS:
        return CORE_TASKS[str(name)]
    path = Path(name).expanduser()
    if path.suffix.lower() != ".toml":
        if str(name).startswith(f"{CORE}/"):
            raise UserError(f"CORE has no task {name}. {suggest(str(name), CORE_TASKS)}")
        raise UserError(
            f"There is no task {name}. {suggest(str(name), TASKS)} Your own is a .toml file, or "
            "comes from a plug-in that --plugin names."
        )
    if not path.is_file():
        raise UserError(f"The task file {name} does not exist.")
    task = read_task(path)
    if task.name.lower() in (*BUILT_IN, CORE):
        raise UserError(f'{path}: {task.name} is a built-in task. Set another, with name = "...".')
    return task
