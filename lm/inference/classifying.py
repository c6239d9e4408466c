"""Labelling texts with a classifier."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from lm.config.base import Precision
from lm.config.kinds import check_use
from lm.data.formats.label_rows import cut_warning
from lm.data.template import Template
from lm.errors import UserError, log, require_at_least, tell
from lm.inference.encoding import label_probabilities
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.ingest.summary import Tally
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity
from lm.tokenizer.base import Ids
from lm.tokenizer.framing import frame_for


class Labeller:
    """Refuses any model but a classifier. No weights are read until there are texts to label."""

    def __init__(self, model: ModelHandle):
        check_use(model.name, model.config, "classify")
        self.model = model
        # Only a run, or a run's export, knows the columns that it was trained on.
        trained = model.template or Template()
        self.columns = trained.texts
        self.label_column = trained.label

    def check_sides(self, count: int, flag: str) -> None:
        """`count` texts make an example, and `flag` is the option that gives the second."""
        name = self.model.name
        if len(self.columns) > count:
            raise UserError(f"{name} was trained on pairs of texts. Give the second with {flag}.")
        if 0 < len(self.columns) < count:
            raise UserError(
                f"{name} was trained on single texts, and not on pairs. Leave out {flag}."
            )

    def classify(
        self, examples: Iterable[Sequence[str]], batch_size: int | None, precision: Precision
    ) -> list[dict[str, Any]]:
        """Each example is one text, or a pair of them."""
        require_at_least("--batch-size", batch_size, 1)
        encoded = self._encode(examples)
        if not encoded:
            return []
        engine = self.model.start_engine(precision, local_devices())
        with Activity("classifying", len(encoded)) as activity:
            probabilities = probabilities_of(engine, encoded, batch_size, activity.advance)
        labels = engine.config.labels
        return [
            {
                "label": labels[row.argmax()],
                "probability": float(row.max()),
                "probabilities": dict(zip(labels, row.tolist(), strict=True)),
            }
            for row in probabilities
        ]

    def _encode(self, examples: Iterable[Sequence[str]]) -> list[list[Ids]]:
        tokenizer = self.model.tokenizer
        tally = Tally(skip_broken=False)
        encoded: list[list[Ids]] = []
        for number, texts in enumerate(examples, start=1):
            self.check_sides(len(texts), "--second")
            if not all(text.strip() for text in texts):
                raise UserError(f"Text {number:,} is empty, so there is nothing to classify.")
            encoded.append([tokenizer.encode(text.strip()) for text in texts])
            tally.tokenized(tokenizer, texts, f"text {number:,}")
        tell(tally.summary.notes())
        return encoded


def probabilities_of(
    engine: Engine,
    examples: Sequence[Sequence[Ids]],
    batch_size: int | None,
    advance: Callable[[int], None],
) -> Float[np.ndarray, "examples labels"]:
    frame = frame_for(engine.config.family, engine.tokenizer)
    limit = engine.config.longest_text
    framed = [frame.around(texts, limit) for texts in examples]
    if cut := sum(each.is_cut for each in framed):
        log.warning("%s", cut_warning(cut, len(framed), limit, "as in training"))
    return label_probabilities(engine, framed, batch_size, advance)
