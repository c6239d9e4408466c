"""Samples and zero-shot scores during training, through the same engine as afterwards."""

from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from lm.config.kinds import kind_of
from lm.config.schema import Config
from lm.data.store.manifest import Store
from lm.data.template import Template
from lm.errors import UserError, log
from lm.evaluation.campaign import Campaign, EvaluationOptions
from lm.evaluation.core.suite import CORE
from lm.evaluation.datasets import DEMO_FOLDER, load_benchmarks
from lm.evaluation.examiners import EXAMINERS, Examiner
from lm.evaluation.results import Result, is_core_task
from lm.evaluation.task import TaskOptions
from lm.evaluation.tasks import find_tasks
from lm.inference.engine import Engine
from lm.inference.loaded import LoadedModel
from lm.locks import locked
from lm.model import lora
from lm.model.parameters import assemble
from lm.planning.layout import Layout
from lm.runs.checkpoints import Arrays
from lm.runs.folder import RunFolder
from lm.runs.metrics import MetricsLog
from lm.runtime import hosts
from lm.training.logs.monitor import Callback

SAMPLE_TOKENS = 120
# The options of `lm zeroshot` that errors name, and the settings that stand for them here.
_SETTINGS = {
    "--data-dir DIR": "log.data_dir=DIR",
    "--tasks": "log.tasks",
    "--limit": "log.tasks_limit",
    "--demo": "log.data_dir=demo",
}


def check_tasks(config: Config) -> None:
    """A task with no data is refused now, and not at its first turn."""
    tasks = find_tasks(config.log.tasks)
    examiner = EXAMINERS.get(kind_of(config.model), Examiner)
    try:
        options = examiner.checked(tasks, TaskOptions())
        # Without its aggregate, CORE too must have every file.
        tasks = [task for task in tasks if task.name != CORE]
        load_benchmarks(tasks, options, _data_dir(config), config.log.tasks_limit)
    except UserError as error:
        message = str(error)
        for option, setting in _SETTINGS.items():
            message = message.replace(option, setting)
        raise UserError(message) from None


def _data_dir(config: Config) -> Path | None:
    name = config.log.data_dir
    if name is None:
        return None
    return DEMO_FOLDER if name == "demo" else Path(name).expanduser()


def sample_prompt(config: Config, template: Template | None) -> str:
    """An empty prompt starts a new document, which suits any text."""
    if config.train.sample_prompt:
        return config.train.sample_prompt
    if template:
        return template.sample
    return "def" if config.data.sources == ("builtin:python",) else ""


def sample_text(model: LoadedModel, prompt: str) -> str:
    """It is greedy or has a fixed seed, so that samples from different steps can be compared."""
    options = model.prompting.preview_options.copy()
    options["max_tokens"] = min(SAMPLE_TOKENS, model.engine.context * 3 // 4)
    [sample] = model.samples([prompt], 1, options)
    return model.prompting.separator + sample.text


def keep_last_sample(
    run: RunFolder, step: int, best_step: int | None, prompt: str, text: str
) -> None:
    """For `lm report`. It is left out if another command has meanwhile taken the run further."""
    entry = {"step": step, "prompt": prompt, "text": text}
    if best_step:
        entry["best_step"] = best_step
    with suppress(UserError, OSError), locked(run.path):
        if max(run.steps(), default=None) != step:
            return
        with closing(MetricsLog(run.samples, step, every_step=False)) as samples:
            if samples.last.get("step") != step:
                samples.record(entry)


def callbacks(
    config: Config, layout: Layout, store: Store, run: RunFolder, last_saved: int
) -> list[Callback]:
    settings = config.log
    prompt = sample_prompt(config, store.template)
    has_samples = hosts.is_first() and (settings.sample_every or run.samples.exists())
    samples = MetricsLog(run.samples if has_samples else None, last_saved, every_step=False)

    def model_of(parameters: Arrays) -> LoadedModel:
        decoder = assemble(
            config.model, lora.merge(parameters, config.lora), layout.activation_dtype
        )
        engine = Engine(decoder, store.tokenizer, layout.devices[:1])
        return LoadedModel(run.path.name, engine, store.template)

    def sample(step: int, parameters: Arrays) -> Mapping[str, Any]:
        text = sample_text(model_of(parameters), prompt)
        with closing(samples):
            samples.record({"step": step, "prompt": prompt, "text": text})
        log.info("Step %d samples: %r", step, prompt + text)
        return {}

    def score(step: int, parameters: Arrays) -> Mapping[str, Any]:
        options = EvaluationOptions(
            TaskOptions(baselines=False), settings.tasks_limit, _data_dir(config)
        )
        metrics = {}
        for result in Campaign([model_of(parameters).handle], settings.tasks, options).run():
            if result["task"] in settings.tasks or not is_core_task(result):
                log.info("Step %d on %s: %s", step, result["task"], _outcome(result))
            for name, value in result["metrics"].items():
                metrics[f"{result['task']}/{name}"] = value
        return metrics

    wanted: list[Callback] = []
    if settings.sample_every:
        wanted.append((settings.sample_every, sample))
    if settings.tasks and settings.tasks_every:
        # A run that is shorter than the period would never be scored.
        wanted.append((min(settings.tasks_every, config.train.steps), score))
    return wanted


def _outcome(result: Result) -> str:
    if "not_run" in result:
        return result["not_run"]
    name, value = next(iter(result["metrics"].items()))
    if value is None:
        return f"{name} overflows"
    caveat = " (not comparable with published figures)" if result.get("not_comparable") else ""
    return f"{name} {value:.2f}{caveat}"
