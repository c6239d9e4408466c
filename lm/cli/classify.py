"""`lm classify`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from lm.cli import reading, standard_input
from lm.cli.process import show, typed_text
from lm.errors import UserError
from lm.runtime.tuning import tune_for_inference


def classify(
    context: Context,
    model: reading.ModelName,
    text: Annotated[
        str | None, Argument(metavar="[TEXT]", help="One text; - reads all of stdin as one.")
    ] = None,
    second: Annotated[str | None, Option(metavar="TEXT", help="The other text of a pair.")] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="Many texts: one a line, or a table. Either may be piped."),
    ] = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="That table's column; by default, as in training.")
    ] = None,
    second_column: reading.SecondColumn = None,
    encoding: reading.Encoding = None,
    batch_size: reading.BatchSize = None,
    precision: reading.PrecisionName = "auto",
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each text.")] = False,
) -> None:
    """Label texts with a classifier: a line for each, with its label and probability."""
    if text is None and prompts is None and standard_input.is_piped():
        prompts = Path("-")
    if (text is None) == (prompts is None):
        raise UserError("Give a TEXT, or --prompts FILE, and not both.")
    if (prompts and second is not None) or (not prompts and (column or second_column)):
        raise UserError("--second goes with a TEXT; --column and --second-column with --prompts.")
    if second_column and not column:
        raise UserError("--second-column needs --column.")
    tune_for_inference()
    from lm.api.model import handle_of
    from lm.inference.classifying import Labeller
    from lm.ingest.readers.prompts import read_texts, read_whole

    labeller = Labeller(handle_of(model))
    is_read = text == "-" or standard_input.is_named_by(prompts)
    beside = "--prompts" if prompts else "a TEXT"
    context.with_resource(standard_input.refusing_unread(beside, "Give one or the other.", is_read))
    examples: list[Sequence[str] | None]
    if prompts:
        named = [typed_text(name) for name in (column, second_column) if name]
        examples = read_texts(prompts, encoding, named or labeller.columns, is_named=bool(named))
    else:
        reading.refuse_file_name(text, "--prompts")
        first = read_whole(Path("-"), encoding) if text == "-" else typed_text(text or "")
        examples = [[first] if second is None else [first, typed_text(second)]]
    answers = iter(labeller.classify(filter(None, examples), batch_size, precision))
    for example in examples:
        if example:
            answer = next(answers)
            line = f"{' '.join(answer['label'].split())}\t{answer['probability']:.4f}"
        else:  # A blank line or row keeps its place, so that answer n is that of text n.
            answer = {"label": None, "probability": None}
            line = ""
        show(json.dumps(answer) if as_json else line, exact=True)
