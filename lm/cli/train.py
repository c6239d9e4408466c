"""`lm train`."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Context, Option

import lm
from lm.cli import reading
from lm.cli.process import show
from lm.errors import UserError, log
from lm.runtime.machine import use_own_tpus_only
from lm.runtime.tuning import tune_process

_PRESETS = (
    "tiny by default; small, shakespeare, shakespeare-long, finetune, instruct, transformer-2017, "
    "fast-124m, gpt2-124m, gpt2-355m, gpt2-774m, gpt2-1558m, translator, translator-long, "
    "transformer-base, bert-small, bert-base, xlnet-small, classify"
)


def train(
    context: Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[PRESET | FILE.toml] [section.key=value]...",
            help=f"A preset ({_PRESETS}) or a file, and changes to it, such as "
            "train.steps=2000 or optimizer.learning_rate=1e-3. docs/settings.md has every key.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE", help="A file, folder, glob, address, hf:name or store. Repeatable."
        ),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The run folder: runs/PRESET-DATANAME by default.")
    ] = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="Fine-tune this model, with its tokenizer.")
    ] = None,
    branch: Annotated[
        str | None,
        Option(
            metavar="RUN/checkpoints/STEP", help="Go on from there in a new run, with its settings."
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan; download, allocate and write nothing.")
    ] = False,
    hardware: Annotated[
        str | None,
        Option(metavar="NAME", help="Plan for hardware such as h100x8, rtx4090x2 or v5e-8."),
    ] = None,
    compile_step: Annotated[
        bool, Option("--compile", help="In a plan, compile the step and give its memory.")
    ] = False,
    save_hlo: Annotated[
        str | None, Option(metavar="FILE", help="--compile, and keep the optimized program.")
    ] = None,
    price: Annotated[
        float | None, Option(metavar="USD", help="In a plan, what all the hardware costs an hour.")
    ] = None,
    mfu: Annotated[
        float | None,
        Option(metavar="SHARE", help="In a plan, the share of peak speed to expect: 0.4."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
    profile: Annotated[
        bool, Option("--profile", help="Record a profiler trace of a few steps.")
    ] = False,
    stop_at: Annotated[
        int | None, Option(metavar="STEP", help="Save and stop here, with the schedule unchanged.")
    ] = None,
    devices: Annotated[
        int | None, Option(metavar="N", help="Use N devices a host; a CPU simulates them.")
    ] = None,
    coordinator: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Host 0's, outside Slurm and TPU pods.")
    ] = None,
    hosts: Annotated[
        int | None, Option(metavar="N", help="How many hosts, to train on or plan for.")
    ] = None,
    host_id: Annotated[int | None, Option(metavar="I", help="This host's number, from 0.")] = None,
    tokenizer: reading.TokenizerName = None,
    val: reading.Val = None,
    max_tokens: reading.MaxTokens = None,
    column: reading.Column = None,
    second_column: reading.SecondColumn = None,
    label: reading.Label = None,
    template: reading.Template = None,
    extract: reading.Extract = None,
    prompt: reading.Prompt = None,
    answer: reading.Answer = None,
    pairs: reading.Pairs = None,
    val_pairs: reading.ValPairs = None,
    answers_only: reading.AnswersOnly = False,
    ignore_columns: reading.IgnoreColumns = None,
    encoding: reading.Encoding = None,
    split_on: reading.SplitOn = None,
    exclude: reading.Exclude = None,
    skip_broken: reading.SkipBroken = False,
) -> None:
    """Pretrain or fine-tune a model. The same command again resumes it."""
    presets, overrides = [], {}
    for argument in arguments or []:
        if setting := re.fullmatch(r"([\w.-]+)=(.*)", argument, re.DOTALL):
            overrides[setting[1]] = reading.typed_setting(setting[1], setting[2])
        else:
            presets.append(argument)
    if len(presets) > 1:
        may_be_pairs = len(presets) == 3 and not (data or pairs)
        raise UserError(
            f"{presets[1]} is no section.key=value. Give each source its own --data, and put "
            "quotation marks around a glob."
            + " For two files that translate each other, write --pairs before them."
            * may_be_pairs
        )
    overrides |= reading.data_settings(data, context)
    overrides |= {"log.profile": "true"} if profile else {}
    preset = presets[0] if presets else None
    given: Any = context.params | {"compile": compile_step or None}
    names = ("hardware", "compile", "save_hlo", "price", "mfu")
    for_plan = {name: given[name] for name in names if given[name] is not None}
    if (for_plan or as_json) and not dry_run:
        flag = next(iter(for_plan), "json").replace("_", "-")
        raise UserError(f"--{flag} is for a plan. Add --dry-run, or to train here, leave it out.")
    tune_process(cache=not dry_run)
    if dry_run:
        use_own_tpus_only()
        on: Any = {"devices": devices, "hosts": hosts} | for_plan
        planned = lm.plan(preset, out=out, init=init, branch=branch, overrides=overrides, **on)
        for line in planned.warnings if as_json else ():
            log.warning("%s", line)
        show(json.dumps(planned.figures) if as_json else planned)
        if not planned.fits:
            raise UserError("This plan does not fit. Its warning says what to change.")
        return
    from lm.cli.after_training import conclude
    from lm.runtime.hosts import is_first, wait_for_all

    run = lm.train(
        preset,
        out=out,
        init=init,
        branch=branch,
        overrides=overrides,
        stop_at=stop_at,
        devices=devices,
        coordinator=coordinator,
        hosts=hosts,
        host_id=host_id,
    )
    if is_first():
        conclude(run)
    wait_for_all()  # A host that left during the sample would look dead.
