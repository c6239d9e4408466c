"""`lm classify`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import lm
from lm.cli import reading, standard_input
from lm.cli.process import show, typed_text
from lm.errors import UserError
from lm.runtime.machine import use_own_tpus_only
from lm.runtime.tuning import tune_process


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
    if (second is not None and prompts) or ((column or second_column) and not prompts):
        raise UserError("--second goes with a TEXT; --column and --second-column with --prompts.")
    if second_column and not column:
        raise UserError("--second-column needs --column.")
    use_own_tpus_only()
    tune_process()
    from lm.api.model import open_model
    from lm.config.kinds import check_use
    from lm.exchange.models import find_model
    from lm.ingest.readers.prompts import read_texts, read_whole

    stored = find_model(model)
    check_use(stored.name, stored.config, "classify")
    is_read = text == "-" or standard_input.is_named_by(prompts)
    beside = "--prompts" if prompts else "a TEXT"
    context.with_resource(standard_input.refusing_unread(beside, "Give one or the other.", is_read))
    texts: list[Any]
    if prompts:
        named = [typed_text(name) for name in (column, second_column) if name]
        own = stored.template.texts if stored.template else ()
        texts = read_texts(prompts, encoding, named or own, is_named=bool(named))
    else:
        reading.refuse_file_name(text, "--prompts")
        first = read_whole(Path("-"), encoding) if text == "-" else typed_text(text or "")
        texts = [[first, *([] if second is None else [typed_text(second)])]]
    loaded = open_model(stored, "float32" if precision == "auto" else precision)
    answers = iter(lm.classify(loaded, filter(None, texts), batch_size=batch_size))
    for parts in texts:
        if parts:
            answer = next(answers)
            line = f"{' '.join(answer['label'].split())}\t{answer['probability']:.4f}"
        else:  # A blank line or row keeps its place, so that answer n is that of text n.
            answer, line = {"label": None, "probability": None}, ""
        show(json.dumps(answer) if as_json else line, exact=True)
