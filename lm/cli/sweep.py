"""`lm sweep`."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Context, Option

import lm
from lm.cli import reading, train
from lm.cli.compare import compare
from lm.cli.process import command_line, path_argument, show
from lm.errors import UserError, log, some
from lm.runtime.machine import use_own_tpus_only
from lm.runtime.tuning import tune_process

_BETWEEN_VALUES = {",": r"(?<!\\),", "+": r"(?<!\\)(?<!\de)\+"}  # The one in 1e+3 is no mark.


def sweep(
    context: Context,
    out: Annotated[
        str, Option(metavar="FOLDER", help="The folder that gets a run for each variant and seed.")
    ],
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[PRESET | FILE.toml] [section.key=A,B,...]...",
            help="A preset or a file of settings, and then any changes to it. A list, such as "
            "model.qk_norm=true,false, tries each value, in every combination with the other "
            "lists. Settings that change together are joined by +, as in "
            "model.width+train.steps=64+200,128+800.",
        ),
    ] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Train each variant with N seeds. The default is 3.")
    ] = None,
    data: train.Data = None,
    init: train.Init = None,
    branch: train.Branch = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the cost. The next three options need this one.")
    ] = False,
    hardware: train.HardwareName = None,
    price: train.Price = None,
    mfu: train.Mfu = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the comparison, or the cost, as JSON.")
    ] = False,
    devices: reading.Devices = None,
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
    """Train a grid of settings with several seeds, and compare them. The same command resumes."""
    preset, settings = train.preset_and_settings(arguments or [], names_data=bool(data or pairs))
    grid, overrides = _grid_and_overrides(settings)
    overrides |= reading.data_settings(data, context)
    shared: dict[str, Any] = {"out": out, "seeds": seeds, "init": init, "branch": branch}
    shared |= {"overrides": overrides, "devices": devices}
    for_plan = train.options_of_a_plan(dry_run, hardware=hardware, price=price, mfu=mfu)
    tune_process(cache=not dry_run)
    if dry_run:
        from lm.api.sweeping import plan_of_sweep

        use_own_tpus_only()
        train.show_plan(plan_of_sweep(preset, grid, **shared, **for_plan), as_json)
    else:
        _conclude(lm.sweep(preset, grid, **shared), as_json)


def _grid_and_overrides(
    settings: Sequence[tuple[str, str]],
) -> tuple[dict[Any, list[Any]], dict[str, Any]]:
    """A setting that is named again gains values, so one that holds a list can have several."""
    from lm.config.schema import holds_a_list

    values: dict[Any, list[Any]] = {}
    for name, text in settings:
        if "+" in name:
            keys = tuple(name.split("+"))
            rows = [_split(row, "+", name) for row in re.split(_BETWEEN_VALUES[","], text)]
            values.setdefault(keys, []).extend(_together(keys, row) for row in rows)
        else:
            parts = [text] if holds_a_list(name) else _split(text, ",", name)
            values.setdefault(name, []).extend(reading.typed_setting(name, part) for part in parts)
    grid = {key: each for key, each in values.items() if len(each) > 1 or isinstance(key, tuple)}
    return grid, {key: each[0] for key, each in values.items() if key not in grid}


def _together(keys: Sequence[str], row: Sequence[str]) -> tuple[Any, ...]:
    if len(row) != len(keys):
        raise UserError(
            f"{'+'.join(keys)} takes {len(keys)} values at a time, not {'+'.join(row)}."
        )
    return tuple(map(reading.typed_setting, keys, row))


def _split(text: str, mark: str, name: str) -> list[str]:
    """A backslash keeps a comma or a plus sign in a value."""
    parts = [re.sub(r"\\([,+])", r"\1", part) for part in re.split(_BETWEEN_VALUES[mark], text)]
    if len(parts) > 1 and not all(parts):
        raise UserError(f"{name}={text} has an empty value. Write its list with no spaces.")
    if re.fullmatch(r"\d+(,\d{3})*,0\d\d(,\d{3})*", text):
        raise UserError(f"{name}={text} would be a list. Write a number with no commas.")
    return parts


def _conclude(done: "lm.Sweep", as_json: bool) -> None:
    if done.elsewhere:
        going = some(len(done.elsewhere), "run")
        log.info("\nOther commands are still training %s. The last to end compares them.", going)
    else:
        _show_results(done, as_json)
    if done.failed:
        path, reason = next(iter(done.failed.items()))
        count = some(len(done.failed), "run")
        raise UserError(f"{count} could not be trained, starting with {path.name}. {reason}")
    if not (done.finished or done.elsewhere):
        raise UserError("Every run diverged. Try lower learning rates, or optimizer.warmup_steps.")


def _show_results(done: "lm.Sweep", as_json: bool) -> None:
    log.info("")
    try:
        compare([*done.finished, *done.diverged], as_json)
    except UserError as error:
        verdict = f"There is no verdict. {error}"
        show(
            json.dumps({"groups": [], "resolved": False, "verdict": verdict})
            if as_json
            else verdict
        )
    if not as_json:
        folder = path_argument(done.path)
        show(f"\nThe runs are in {done.path}. To draw them:\n  {command_line('report', folder)}")
