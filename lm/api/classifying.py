"""`lm.classify`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from lm.api.model import Model, find, start_engine, template_of
from lm.config.base import Precision
from lm.config.kinds import check_use
from lm.data.labelled import cut_warning
from lm.errors import UserError, log
from lm.inference.encoding import label_probabilities
from lm.inference.engine import Engine
from lm.ingest.readers.templates import Template
from lm.ingest.summary import Tally
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity
from lm.tokenizer.base import Ids
from lm.tokenizer.framing import frame_for


def classify(
    model: Model | str | os.PathLike[str],
    texts: str | Iterable[str | Sequence[str]],
    *,
    batch_size: int | None = None,
    precision: Precision = "auto",
) -> list[dict[str, Any]]:
    """For each text, or pair of texts, the likeliest `label` and its `probability`.

    `probabilities` has every label's. A long text is cut, as it was in training.
    """
    if batch_size is not None and batch_size < 1:
        raise UserError(f"--batch-size must be at least 1, not {batch_size}.")
    name, found = find(model)
    check_use(name, found.config, "classify")
    template, encoded, tally = template_of(model, found), [], Tally(skip_broken=False)
    for number, given in enumerate([texts] if isinstance(texts, str) else texts, start=1):
        parts: list[Any] = list(given) if isinstance(given, tuple | list) else [given]
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise UserError("classify takes a list of texts, or of pairs of texts.")
        check_sides(name, template, len(parts), "--second")
        if not all(part.strip() for part in parts):
            raise UserError(f"Text {number:,} is empty, so there is nothing to classify.")
        encoded.append([found.tokenizer.encode(part.strip()) for part in parts])
        tally.tokenized(found.tokenizer, parts, f"text {number:,}")
    for note in tally.summary.notes():
        log.info("%s", note)
    if not encoded:
        return []
    labels, engine = found.config.labels, start_engine(found, precision, local_devices())
    return [
        {
            "label": labels[row.argmax()],
            "probability": float(row.max()),
            "probabilities": dict(zip(labels, row.tolist(), strict=True)),
        }
        for row in probabilities_of(engine, encoded, batch_size)
    ]


def check_sides(name: str, template: Template | None, count: int, flag: str) -> None:
    """Only a run, or its export, knows whether it learned from pairs."""
    if template and len(template.texts) > count:
        raise UserError(f"{name} was trained on pairs of texts. Give the second with {flag}.")
    if template and len(template.texts) < count:
        raise UserError(f"{name} was trained on single texts, and not on pairs. Leave out {flag}.")


def probabilities_of(
    engine: Engine, examples: Sequence[Sequence[Ids]], batch_size: int | None
) -> Float[np.ndarray, "examples labels"]:
    frame = frame_for(engine.config.family, engine.tokenizer)
    limit = engine.config.longest_text
    framed = [frame.around(texts, limit) for texts in examples]
    if cut := sum(each.is_cut for each in framed):
        log.warning("%s", cut_warning(cut, len(framed), limit, "as in training"))
    with Activity("classifying", len(framed)) as activity:
        return label_probabilities(engine, framed, batch_size, activity.advance)
