"""`lm zeroshot`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import lm
from lm.cli import reading
from lm.cli.process import show
from lm.errors import UserError, log
from lm.runtime.tuning import tune_for_inference

_TASKS_HELP = (
    "Any of coqa, wmt14_fr_en, cnn_dailymail, nq_open (the default four), lambada, wmt14_en_fr, "
    "wikitext2, wsc273, piqa, arc_easy, hellaswag, core (22 tasks and their aggregate), core/TASK, "
    "your own FILE.toml, or a plug-in's task."
)


def zeroshot(
    context: Context,
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Run folders, Hugging Face folders or hub names. RUN/checkpoints/* gives a curve.",
        ),
    ],
    tasks: Annotated[list[str] | None, Option(metavar="A,B", help=_TASKS_HELP)] = None,
    data_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Read DIR/TASK/SPLIT.jsonl and the like, not the hub."),
    ] = None,
    demo: Annotated[
        bool, Option("--demo", help="A smoke test on a few model-written examples, offline.")
    ] = False,
    limit: Annotated[
        int | None, Option(metavar="N", help="A seeded random subset of rows.")
    ] = None,
    shots: Annotated[
        int | None, Option(metavar="N", help="Solved examples for translation and nq_open (8).")
    ] = None,
    greedy: Annotated[bool, Option("--greedy", help="Do not sample summaries.")] = False,
    baselines: Annotated[bool, Option(help="Also score each task's baselines.")] = True,
    stride: Annotated[
        int | None, Option(metavar="N", help="Tokens between perplexity windows (the context).")
    ] = None,
    seed: Annotated[int, Option(metavar="S", help="For --limit and for sampled summaries.")] = 0,
    overlap: Annotated[
        list[str] | None,
        Option(metavar="SOURCE", help="A training corpus to check for the tasks' text."),
    ] = None,
    encoding: reading.Encoding = None,
    batch_size: reading.BatchSize = None,
    precision: reading.PrecisionName = "auto",
    devices: reading.Devices = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where files go: results, or results/demo.")
    ] = None,
) -> None:
    """Measure models on the GPT-2 paper's tasks, or on CORE. The same command again resumes."""
    tune_for_inference()
    from lm.evaluation.core.suite import CORE_TASKS
    from lm.evaluation.folder import ResultsFolder
    from lm.evaluation.results import shown
    from lm.evaluation.tasks import TASKS
    from lm.reports.demo_table import format_demo_table
    from lm.reports.table import format_table

    for model in models:
        is_task = model in TASKS or model in CORE_TASKS or model.endswith(".toml")
        if is_task and not Path(model).is_dir():
            raise UserError(f"{model} is a task, not a model. Join tasks with commas: --tasks A,B.")
    names = [name.strip() for group in tasks or [] for name in group.split(",") if name.strip()]
    out = out or Path("results/demo" if demo else "results")
    changed: Any = {"tasks": names if tasks else None, "overlap": overlap or (), "out": out}
    lm.evaluate(**context.params | changed)  # Its arguments have the names of these options.
    results = shown(ResultsFolder(out.expanduser()).read())  # with earlier models too
    is_all_demo = all(result["protocol"]["demo"] for result in results)
    show(format_demo_table(results) if is_all_demo else format_table(results))
    log.info("The scores, the figure and every example are in %s", out / "report.html")
