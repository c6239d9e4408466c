"""`lm train`."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Context, Option

import lm
from lm.cli import reading
from lm.cli.process import show
from lm.errors import UserError, log, refuse_plan_options
from lm.runtime.clock import timing_the_command
from lm.runtime.machine import use_own_tpus_only
from lm.runtime.tuning import tune_process

# `lm sweep` takes these too.
Data = Annotated[
    list[str] | None,
    Option(
        metavar="SOURCE",
        help="What to train on: a file, folder, glob, address, hf:owner/name or token store. "
        "Repeatable.",
    ),
]
Init = Annotated[
    str | None, Option(metavar="MODEL", help="Fine-tune this model, with its tokenizer.")
]
Branch = Annotated[
    str | None,
    Option(
        metavar="RUN/checkpoints/STEP",
        help="Start a new run from this checkpoint, with its run's settings.",
    ),
]
HardwareName = Annotated[
    str | None,
    Option(metavar="NAME", help="Plan for hardware such as h100x8, rtx4090x2 or v5e-8."),
]
Price = Annotated[
    float | None, Option(metavar="USD", help="What all of the hardware costs an hour.")
]
Mfu = Annotated[
    float | None,
    Option(metavar="SHARE", help="The share of peak speed to expect. The default is 0.4."),
]


def train(
    context: Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[PRESET | FILE.toml] [section.key=value]...",
            help="A preset or a file of settings, and then any changes to it, such as "
            "train.steps=2000. docs/settings.md has every key. The default preset is tiny; with "
            "--depth, --minutes or --budget it is dial, and with --init or --label, lm picks one "
            "that suits the data.",
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        Option(metavar="M", help="Train the best model that M minutes on this machine allow."),
    ] = None,
    budget: Annotated[
        float | None,
        Option(metavar="USD", help="Train the best model that this buys, at --price an hour."),
    ] = None,
    depth: Annotated[
        int | None,
        Option(metavar="N", help="Train N layers, with the width, length and rates to suit them."),
    ] = None,
    fastest: Annotated[
        bool,
        Option("--fastest", help="Add parts that learn faster, but that lm export cannot write."),
    ] = False,
    data: Data = None,
    out: Annotated[
        str | None,
        Option(
            metavar="DIR", help="The run's folder. The default is in runs/, named after the run."
        ),
    ] = None,
    mirror: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Copy each checkpoint to this s3:// or gs:// address, or folder. With an empty "
            "disk, the same command resumes from there.",
        ),
    ] = None,
    init: Init = None,
    branch: Branch = None,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run",
            help="Only print the plan. The other options here need this one, though the next three "
            "also go with --budget.",
        ),
    ] = False,
    hardware: HardwareName = None,
    compile_step: Annotated[
        bool, Option("--compile", help="Compile the step, and give the compiler's count of memory.")
    ] = False,
    save_hlo: Annotated[
        str | None, Option(metavar="FILE", help="Compile the step, and write the program to FILE.")
    ] = None,
    price: Price = None,
    mfu: Mfu = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
    profile: Annotated[
        bool, Option("--profile", help="Record a profiler trace of a few steps.")
    ] = False,
    stop_at: Annotated[
        int | None, Option(metavar="STEP", help="Save and stop here, with the schedule unchanged.")
    ] = None,
    devices: Annotated[
        int | None, Option(metavar="N", help="Use N devices on each host. A CPU simulates them.")
    ] = None,
    coordinator: Annotated[
        str | None,
        Option(metavar="ADDRESS:PORT", help="Host 0's address. Slurm jobs and TPU pods need none."),
    ] = None,
    hosts: Annotated[
        int | None, Option(metavar="N", help="The number of hosts to train on, or to plan for.")
    ] = None,
    host_id: Annotated[int | None, Option(metavar="I", help="This host's number, from 0.")] = None,
    tokenizer: reading.TokenizerName = None,
    val: reading.Val = None,
    max_tokens: reading.MaxTokens = None,
    column: reading.Column = None,
    second_column: reading.SecondColumn = None,
    label: reading.Label = None,
    template: reading.TemplateOption = None,
    extract: reading.Extract = None,
    prompt: reading.PromptOption = None,
    answer: reading.AnswerOption = None,
    pairs: reading.PairsOption = None,
    val_pairs: reading.ValPairs = None,
    answers_only: reading.AnswersOnly = False,
    ignore_columns: reading.IgnoreColumns = None,
    encoding: reading.Encoding = None,
    split_on: reading.SplitOn = None,
    exclude: reading.Exclude = None,
    skip_broken: reading.SkipBroken = False,
) -> None:
    """Pretrain or fine-tune a model. The same command again resumes it."""
    preset, settings = preset_and_settings(arguments or [], names_data=bool(data or pairs))
    overrides = {key: reading.typed_setting(key, value) for key, value in settings}
    overrides |= reading.data_settings(data, context)
    if profile:
        overrides["log.profile"] = "true"
    for_plan = options_of_a_plan(dry_run, compile=compile_step or None, save_hlo=save_hlo)
    dial = _given(hardware=hardware, price=price, mfu=mfu)
    dial |= {"depth": depth, "minutes": minutes, "budget": budget, "fastest": fastest}
    options_of_a_plan(dry_run, json=as_json or None)
    tune_process(cache=not dry_run)
    if dry_run:
        if mirror is not None:
            log.info("Note: a plan does not look at the mirror, where the run may have begun.")
        use_own_tpus_only()
        planned = lm.plan(
            preset,
            out=out,
            init=init,
            branch=branch,
            overrides=overrides,
            devices=devices,
            hosts=hosts,
            **dial,
            **for_plan,
        )
        show_plan(planned, as_json)
        return
    with timing_the_command():
        run = lm.train(
            preset,
            out=out,
            init=init,
            branch=branch,
            mirror=mirror,
            overrides=overrides,
            stop_at=stop_at,
            devices=devices,
            coordinator=coordinator,
            hosts=hosts,
            host_id=host_id,
            **dial,
        )
    from lm.cli.after_training import conclude
    from lm.runtime.hosts import is_first, wait_for_all

    if is_first():
        conclude(run)
    wait_for_all()  # A host that left during the sample would look dead.


def options_of_a_plan(dry_run: bool, **options: Any) -> dict[str, Any]:
    """Those that were given. They are refused without --dry-run."""
    if not dry_run:
        refuse_plan_options(**options)
    return _given(**options)


def _given(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def preset_and_settings(
    arguments: list[str], names_data: bool
) -> tuple[str | None, list[tuple[str, str]]]:
    """The settings are as they were typed, in order."""
    others, settings = [], []
    for argument in arguments:
        if setting := re.fullmatch(r"([\w.+-]+)=(.*)", argument, re.DOTALL):
            settings.append((setting[1], setting[2]))
        else:
            others.append(argument)
    if not others:
        return None, settings
    preset, *strays = others
    if strays:
        advice = "Give each source its own --data, and put quotation marks around a glob."
        if len(strays) == 2 and not names_data:
            advice += " For two files that translate each other, write --pairs before them."
        if any(value.endswith(",") for _, value in settings):
            advice = "Write a list with no spaces."
        raise UserError(f"{strays[0]} is no section.key=value. {advice}")
    return preset, settings


def show_plan(plan: "lm.Plan", as_json: bool) -> None:
    if as_json:
        for line in plan.warnings:
            log.warning("%s", line)
        show(json.dumps(plan.figures))
    else:
        show(plan)
    if not plan.fits:
        raise UserError("This plan does not fit. Its warning says what to change.")
