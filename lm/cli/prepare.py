"""`lm prepare`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from lm.cli import reading
from lm.cli.process import command_line, show
from lm.errors import UserError
from lm.runtime.tuning import collect_less_often


def prepare(
    context: Context,
    out: Annotated[
        str, Option(metavar="DIR", help="Where the store goes: a folder, or in a bucket.")
    ],
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="SOURCE...",
            help="Files, folders, globs, https, s3 or gs addresses, or hf:owner/name.",
        ),
    ] = None,
    tokenizer: reading.TokenizerName = None,
    val: reading.Val = None,
    max_tokens: reading.MaxTokens = None,
    column: reading.Column = None,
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
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a store in --out that was made from other input.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Turn text into a token store, by default with a BPE of 4,096 tokens trained on it."""
    collect_less_often()
    from lm.config.schema import Config
    from lm.data.formats.choosing import format_for
    from lm.data.prepare import prepare_corpus
    from lm.data.workers.options import WorkOptions
    from lm.network.buckets import Bucket, storage_at

    if not (sources or pairs):
        raise UserError("Name a SOURCE to prepare, such as a file or a folder.")
    settings = reading.data_settings(sources, context)
    example_format = format_for(Config().changed(settings, "the options").data, seq2seq)
    place = storage_at(out, "--out")
    work = WorkOptions(workers, executor, dedupe, filter, filter_limit)
    destination = place if isinstance(place, Bucket) else Path(out).expanduser()
    store = prepare_corpus(example_format, destination, overwrite=overwrite, work=work)
    train, validation = len(store.train), len(store.validation)
    if as_json:
        counts = {
            "tokens": train + validation,
            "train_tokens": train,
            "validation_tokens": validation,
            "sources": [source.counts().model_dump() for source in store.by_source()],
        }
        identity = {"vocab_size": store.tokenizer.vocab_size, "fingerprint": store.fingerprint}
        show(json.dumps(counts | identity | store.summary.model_dump()))
    else:
        show(f"{out} holds {train + validation:,} tokens. Train on them with:")
        start = example_format.how_to_train(out)
        show(f"  {command_line('train', *start, '--data', out)}")
