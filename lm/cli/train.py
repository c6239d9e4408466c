"""`lm train`."""

import re
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lm.cli import reading
from lm.cli.process import command_line, keep_freed_memory, show, typed_text
from lm.errors import UserError, log

if TYPE_CHECKING:
    from lm.api.training import Run


def train(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[PRESET | FILE.toml] [section.key=value]...",
            help="A preset (tiny by default, small, shakespeare) or a file, and changes to it.",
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
    stop_at: Annotated[
        int | None, Option(metavar="STEP", help="Save and stop here, with the schedule unchanged.")
    ] = None,
    devices: Annotated[
        int | None, Option(metavar="N", help="Use N devices, not all; a CPU simulates them.")
    ] = None,
    tokenizer: reading.TokenizerName = None,
    val: reading.Val = None,
    max_tokens: reading.MaxTokens = None,
    column: reading.Column = None,
    encoding: reading.Encoding = None,
    split_on: reading.SplitOn = None,
    exclude: reading.Exclude = None,
    skip_broken: reading.SkipBroken = False,
) -> None:
    """Pretrain a model. The same command again resumes it."""
    presets, overrides = [], {}
    for argument in arguments or []:
        if setting := re.fullmatch(r"([\w.-]+)=(.*)", argument, re.DOTALL):
            overrides[setting[1]] = setting[2]
        else:
            presets.append(argument)
    if len(presets) > 1:
        raise UserError(
            f"{presets[1]} is no section.key=value. Give each source its own --data, and put "
            "quotation marks around a glob."
        )
    overrides |= reading.data_settings(
        sources=data,
        tokenizer=tokenizer,
        val=val,
        max_tokens=max_tokens,
        column=column,
        encoding=encoding,
        split_on=split_on,
        exclude=exclude,
        skip_broken=skip_broken,
    )
    keep_freed_memory()
    from lm.api import training

    preset = presets[0] if presets else "tiny"
    _conclude(
        training.train(preset, out=out, overrides=overrides, stop_at=stop_at, devices=devices)
    )


def _conclude(run: "Run") -> None:
    from lm.storage.run import RunFolder

    show(f"Validation loss at step {run.step}: {run.val_loss:.4f} nats a token.")
    prompt, model = typed_text(RunFolder(run.path).read()[0].train.sample_prompt), run.load()
    try:
        text = model.generate(prompt, max_tokens=min(120, model.context * 3 // 4), top_k=40, seed=0)
    except UserError as error:
        log.warning("There is no sample: %s", error)
    else:
        show(f"\nA sample:\n\n{prompt}{text}")
    folder = f"./{run.path}" if str(run.path).startswith("-") else str(run.path)
    show(f"\nThe run is in {run.path}. Try next:")
    show(f"  {command_line('sample', folder, *([prompt] if prompt else []))}")
    show(f"  {command_line('zeroshot', folder, '--demo')}")
