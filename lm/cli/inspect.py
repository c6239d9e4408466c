"""`lm inspect`."""

import json
from typing import Annotated, Literal

from typer import Argument, Context, Option

from lm.cli import reading
from lm.cli.process import show
from lm.errors import UserError, log

LONGEST_SHOWN = 800  # characters of a stretch


def inspect(
    context: Context,
    sources: Annotated[
        list[str] | None,
        Argument(metavar="SOURCE...", help="Whatever `lm prepare` reads, a store, or a run."),
    ] = None,
    split: Annotated[
        Literal["train", "validation"] | None, Option(help="Only this side; by default, both.")
    ] = None,
    limit: Annotated[
        str, Option(metavar="N|all", help="How many to show. With all, none is shortened.")
    ] = "10",
    removed: Annotated[
        bool, Option("--removed", help="Show a sample of what --dedupe and --filter removed.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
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
    seq2seq: reading.Seq2SeqOption = False,
    encoding: reading.Encoding = None,
    split_on: reading.SplitOn = None,
    exclude: reading.Exclude = None,
    skip_broken: reading.SkipBroken = False,
    workers: reading.Workers = None,
    executor: reading.ExecutorOption = None,
    dedupe: reading.Dedupe = False,
    filter: reading.FilterOption = None,
    filter_limit: reading.FilterLimit = None,
) -> None:
    """Show documents or examples as a model gets them, with the scored parts marked."""
    from lm.data.workers.options import ONE_PROCESS
    from lm.evaluation.inspection import as_dict, find_removed, find_shown

    if limit != "all" and not limit.isdecimal():
        raise UserError(f"--limit takes a number or all, not {limit}.")
    most = None if limit == "all" else int(limit)
    settings = reading.data_settings(None, context)
    options = {key.removeprefix("data."): value for key, value in settings.items()}
    work = {name: context.params[name] for name in vars(ONE_PROCESS)}
    options |= {
        name: value for name, value in work.items() if value is not None and value is not False
    }
    if removed:
        for row in find_removed(sources or [], split, most, seq2seq, options):
            like = f", which is like {row['repeats']}" if row["repeats"] else ""
            heading = f"\n─── {row['rule']}: {row['place']}{like} ───"
            show(json.dumps(row) if as_json else f"{heading}\n{row['text']}")
        return
    items = find_shown(sources or [], split, most, seq2seq, options)
    if not as_json:
        log.info("What stands between ⟦ and ⟧ is scored.")
    for item in items:
        if as_json:
            show(json.dumps(as_dict(item)))
            continue
        show(f"\n─── {item.split}: {item.source} ───")
        for text, is_scored in item.stretches:
            text = text if most is None else _shortened(text)
            show(f"⟦{text}⟧" if is_scored else text, end="")
        show("")


def _shortened(text: str) -> str:
    half = LONGEST_SHOWN // 2
    hidden = len(text) - LONGEST_SHOWN
    if hidden < half:
        return text
    return f"{text[:half]}\n[... {hidden:,} more characters ...]\n{text[-half:]}"
