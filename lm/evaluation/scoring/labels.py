"""Scoring a classifier: its likeliest label against each text's own."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lm.config.schema import Config
from lm.data.formats.label_encoder import labelled_record
from lm.data.formats.label_rows import class_numbers, has_pairs_of_texts
from lm.data.formats.labels import Labels
from lm.data.inputs import Inputs
from lm.data.store.manifest import Store
from lm.data.token_records import Records, TokenRecord
from lm.evaluation import classification
from lm.evaluation.figures import Figures
from lm.evaluation.scoring import seen
from lm.evaluation.scoring.base import Advance, Material, Scorer
from lm.inference.classifying import Labeller, probabilities_of
from lm.inference.engine import Engine
from lm.ingest.summary import Tally
from lm.runtime.progress import Activity
from lm.tokenizer.base import Ids


class LabelledIds(NamedTuple):
    texts: Sequence[Ids]
    label: int  # its number in the model


class Verdicts(NamedTuple):
    probabilities: Float[np.ndarray, "examples labels"]
    true: Int[np.ndarray, " examples"]


class LabelScorer(Scorer[Labels, Sequence[LabelledIds], Verdicts]):
    def read_sources(self) -> Material[Sequence[LabelledIds]]:
        Labeller(self.model).check_sides(len(self.format.text_columns), "--second-column")
        tally = Tally(self.format.data.skip_broken)
        inputs = self.open_sources(tally)
        with Activity("reading the examples"):
            sources = {
                name: list(islice(self._examples(each, tally), self.options.limit))
                for name, each in inputs.items()
            }
        tally.check_little_is_lost()
        return self._material(sources, "each row's likeliest label", tally.summary.notes())

    def _examples(self, inputs: Inputs, tally: Tally) -> Iterator[LabelledIds]:
        is_pair = len(self.format.text_columns) > 1
        for source in inputs.sources:
            for _, [record] in self.format.read_records(source, tally, self.model.tokenizer):
                yield LabelledIds(*record.labelled(is_pair))

    def read_validation(self, store: Store, config: Config) -> Material[Sequence[LabelledIds]]:
        is_pair = has_pairs_of_texts(store)
        Labeller(self.model).check_sides(2 if is_pair else 1, "--second-column")
        in_model = class_numbers(store.labels, self.model.config.labels)
        sources: dict[str, list[LabelledIds]] = {}
        for source in store.by_source():
            if not source.validation:
                continue
            records = Records(source.validation, source.validation_marks)
            sources[source.name] = []
            for n in range(len(records.counts))[: self.options.limit]:
                texts, in_store = records.record(n).labelled(is_pair)
                sources[source.name].append(LabelledIds(texts, in_model[in_store]))
        return self._material(sources, "the validation set's likeliest labels", [])

    def _material(
        self, sources: Mapping[str, Sequence[LabelledIds]], how: str, notes: list[str]
    ) -> Material[Sequence[LabelledIds]]:
        config = self.model.config
        f1 = classification.describe_f1(config.labels)
        protocol = {"scoring": how, "f1": f1, "context": config.longest_text}
        return Material(sources, protocol, sum(map(len, sources.values())), notes=lambda: notes)

    def divide(
        self, material: Material[Sequence[LabelledIds]], trained: seen.Trained, scratch: Path
    ) -> tuple[Mapping[str, Sequence[LabelledIds]], Mapping[str, Sequence[LabelledIds]]]:
        tokenizer = self.model.tokenizer

        def records(example: LabelledIds) -> list[TokenRecord]:
            """A text is seen under any label."""
            return [labelled_record(example.texts, 0, tokenizer)]

        return seen.divide_examples(
            material.sources, records, "labels", tokenizer, trained, scratch
        )

    def measure(
        self, engine: Engine, items: Sequence[LabelledIds], advance: Advance
    ) -> Verdicts | None:
        if not items:
            return None
        texts = [example.texts for example in items]
        probabilities = probabilities_of(engine, texts, self.options.batch_size, advance)
        return Verdicts(probabilities, np.array([example.label for example in items]))

    def summarise(self, measured: Sequence[Verdicts], weights: Sequence[float]) -> Figures:
        probabilities = np.concatenate([each.probabilities for each in measured])
        true = np.concatenate([each.true for each in measured])
        return classification.summarise(probabilities, true, self.model.config.labels)
