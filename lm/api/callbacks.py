"""Samples and zero-shot scores during training, through the same engine as afterwards."""

from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from lm.api.evaluation import evaluate
from lm.api.model import Model
from lm.config.schema import Config
from lm.data.store.manifest import Store
from lm.errors import UserError, log
from lm.evaluation import supervised
from lm.evaluation.datasets import DEMO_FOLDER, load_benchmarks
from lm.evaluation.task import TaskOptions
from lm.evaluation.tasks import find_task
from lm.inference.engine import Engine
from lm.ingest.readers.templates import Template
from lm.locks import locked
from lm.model import lora
from lm.model.parameters import assemble
from lm.planning.layout import Layout
from lm.runs.checkpoints import Arrays
from lm.runs.folder import RunFolder
from lm.runs.metrics import MetricsLog
from lm.runtime import hosts
from lm.training.logs.monitor import Callback


def check_tasks(config: Config) -> None:
    """A task with no data is refused now, and not at its first turn."""
    tasks, options = [find_task(name) for name in config.log.tasks], TaskOptions()
    try:
        if config.model.encoder_layers:
            supervised.check_tasks(tasks)
            options = TaskOptions(shots=0)
        load_benchmarks(tasks, options, _data_dir(config), config.log.tasks_limit)
    except UserError as error:
        message = (
            str(error).replace("--data-dir DIR", "log.data_dir=DIR").replace("--tasks", "log.tasks")
        )
        raise UserError(message.replace("--demo", "log.data_dir=demo")) from None


def _data_dir(config: Config) -> Path | None:
    name = config.log.data_dir
    return None if name is None else DEMO_FOLDER if name == "demo" else Path(name).expanduser()


def sample_prompt(config: Config, template: Template | None) -> str:
    """An empty prompt starts a new document, which suits any text."""
    if config.train.sample_prompt:
        return config.train.sample_prompt
    if template:
        return template.sample
    return "def" if config.data.sources == ("builtin:python",) else ""


def sample_text(model: Model, prompt: str) -> str:
    """With a fixed seed, so that samples from different steps can be compared."""
    max_tokens = min(120, model.context * 3 // 4)
    if model._prompting.template:  # The answer goes below its input.
        return "\n" + model.generate(prompt, max_tokens=max_tokens, temperature=0)
    return model.generate(prompt, max_tokens=max_tokens, top_k=40, seed=0)


def keep_last_sample(
    run: RunFolder, step: int, best_step: int | None, prompt: str, text: str
) -> None:
    """For `lm report`. It is left out if another command has meanwhile taken the run further."""
    with suppress(UserError, OSError), locked(run.path):
        if run.steps()[-1:] == [step]:
            with closing(MetricsLog(run.samples, step, every_step=False)) as samples:
                if samples.last.get("step") != step:
                    best = {"best_step": best_step} if best_step else {}
                    samples.record({"step": step, "prompt": prompt, "text": text} | best)


def callbacks(
    config: Config, layout: Layout, store: Store, run: RunFolder, last_saved: int
) -> list[Callback]:
    settings, prompt = config.log, sample_prompt(config, store.template)
    has_samples = hosts.is_first() and (settings.sample_every or run.samples.exists())
    samples = MetricsLog(run.samples if has_samples else None, last_saved, every_step=False)

    def model_of(parameters: Arrays) -> Model:
        decoder = assemble(config.model, lora.merge(parameters, config.lora), layout.dtype)
        engine = Engine(decoder, store.tokenizer, layout.devices[:1])
        return Model(run.path.name, engine, template=store.template)

    def sample(step: int, parameters: Arrays) -> Mapping[str, Any]:
        text = sample_text(model_of(parameters), prompt)
        with closing(samples):
            samples.record({"step": step, "prompt": prompt, "text": text})
        log.info("Step %d samples: %r", step, prompt + text)
        return {}

    def score(step: int, parameters: Arrays) -> Mapping[str, Any]:
        model, limit, folder = model_of(parameters), settings.tasks_limit, _data_dir(config)
        results = evaluate(model, settings.tasks, limit=limit, data_dir=folder, baselines=False)
        for result in results:
            first = next(iter(result["metrics"].items()), None)
            outcome = f"{first[0]} {first[1] or 0:.2f}" if first else result["not_run"]
            log.info("Step %d on %s: %s", step, result["task"], outcome)
        return {f"{r['task']}/{name}": v for r in results for name, v in r["metrics"].items()}

    wanted = [(settings.sample_every, sample), (settings.tasks_every * bool(settings.tasks), score)]
    return [(every, callback) for every, callback in wanted if every]
