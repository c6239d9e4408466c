"""`lm.score`: how well a model predicts some text, or answers some prompts."""

from typing import Any

from lm.api.model import AnyModel, handle_of
from lm.config.base import Precision
from lm.config.data import Sources, listed
from lm.config.schema import Config
from lm.errors import suggest
from lm.evaluation.scoring.base import ScoreOptions
from lm.evaluation.scoring.path import score_model

READING = (
    *("column", "template", "extract", "encoding", "split_on", "exclude", "skip_broken"),
    *("prompt", "answer", "pairs", "answers_only", "ignore_columns", "second_column", "label"),
)


def score(
    model: AnyModel,
    sources: Sources | None = None,
    *,
    generate: bool = False,
    beams: int | None = None,
    max_tokens: int | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    precision: Precision = "auto",
    devices: int | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """The loss, perplexity and bits a byte on any SOURCEs, or with none, on a run's validation set.

    `reading` takes the options of `lm prepare`, such as `column`, or `prompt` and `answer`. With
    `generate`, the model's own answers are scored too. `limit` keeps the first documents or prompts
    of each source. The result is what `lm score --json` prints. Its figures are of what a run was
    not trained on, and those of the rest are under `seen`.

    A classifier gets its accuracy, F1 and Matthews' correlation, on a table's `column` and `label`.
    """
    options = ScoreOptions(generate, beams, max_tokens, limit, batch_size, precision, devices)
    for name in reading:
        if name not in READING:
            raise TypeError(f"There is no option {name}. {suggest(name, READING)}")
    settings = {f"data.{name}": value for name, value in reading.items() if value is not None}
    settings["data.sources"] = listed(sources or ())
    settings["data.pairs"] = listed(reading.get("pairs") or ()) or None
    return score_model(handle_of(model), Config().changed(settings, "the options").data, options)
