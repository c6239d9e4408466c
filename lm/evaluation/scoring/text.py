"""Scoring plain text: the loss on every token."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from lm.config.schema import Config
from lm.data.datasets import Dataset
from lm.data.formats.text import Text
from lm.data.inputs import Inputs
from lm.data.store.manifest import Store
from lm.data.texts import all_text
from lm.data.token_files import check_character_ids
from lm.errors import UserError
from lm.evaluation import likelihood
from lm.evaluation.figures import Figures
from lm.evaluation.likelihood import Likelihood, ScoredWindow
from lm.evaluation.scoring import seen
from lm.evaluation.scoring.base import Advance, Material, ScoreOptions, Scorer
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.inference.requests import ScoreRequest
from lm.ingest.summary import Tally

WindowStream = Iterator[ScoredWindow]  # It is never all in memory.


class TextScorer(Scorer[Text, WindowStream, Likelihood]):
    def __init__(self, example_format: Text, model: ModelHandle, options: ScoreOptions):
        super().__init__(example_format, model, options)
        if options.generate:
            raise UserError(
                "--generate needs examples. Give --prompt and --answer, --pairs or --answers-only."
            )

    def read_sources(self) -> Material[WindowStream]:
        tally = Tally(self.format.data.skip_broken)
        inputs = self.open_sources(tally)
        for each in inputs.values():
            check_character_ids(each.token_files, self.model.tokenizer)

        def notes() -> list[str]:
            if not self.options.limit:
                self.format.check_options_were_used(tally.summary)
            return tally.summary.notes()

        how = "each document from end-of-text, and each token once, in windows of the context"
        return Material(
            {name: self._document_windows(each, tally) for name, each in inputs.items()},
            {"scoring": how, "documents_are": "document"},
            size=0 if self.options.limit else sum(each.text_bytes for each in inputs.values()),
            notes=notes,
        )

    def _document_windows(self, inputs: Inputs, tally: Tally) -> WindowStream:
        tokenizer, context = self.model.tokenizer, self.model.config.context
        documents = all_text(inputs, self.format, tally, tokenizer)
        for place, pieces in islice(documents, self.options.limit):
            count = partial(tally.count_bytes, place)
            yield from likelihood.document_windows(pieces, tokenizer, context, count)
        tally.check_little_is_lost()

    def read_validation(self, store: Store, config: Config) -> Material[WindowStream]:
        tokenizer = self.model.tokenizer
        datasets, weights = self.validation_rows(store, config)
        sources = {}
        for each in datasets.validation:
            windows = self._row_windows(each.dataset, config.train.isolate_documents)
            sources[each.name] = likelihood.grouped_by_document(windows, tokenizer.end_of_text)
        length = min(config.sequence_length, self.model.config.context)
        how = f"the validation set, every token, in sequences of {length:,}"
        tokens = sum(each.tokens for each in datasets.validation)
        return Material(
            sources,
            {"scoring": how, "documents_are": "group"},
            size=0 if self.options.limit else tokens * float(tokenizer.byte_lengths.mean()),
            weights=weights,
        )

    def _row_windows(self, rows: Dataset, isolates_documents: bool) -> WindowStream:
        tokenizer = self.model.tokenizer
        for n in range(len(rows))[: self.options.limit]:
            tokens = rows[n]["tokens"]
            last = len(tokens) - 1
            starts = [0]
            if isolates_documents:
                starts += (np.flatnonzero(tokens[1:last] == tokenizer.end_of_text) + 1).tolist()
            for start, end in pairwise([*starts, last]):
                request = ScoreRequest(tuple(tokens[start : end + 1].tolist()), end - start)
                size = int(tokenizer.byte_lengths[tokens[start + 1 : end + 1]].sum())
                yield ScoredWindow(request, size, ends_document=end == last)

    def divide(
        self, material: Material[WindowStream], trained: seen.Trained, scratch: Path
    ) -> tuple[Mapping[str, WindowStream], Mapping[str, WindowStream]]:
        are_documents = material.protocol["documents_are"] == "document"
        tokenizer = self.model.tokenizer
        return seen.divide_windows(material.sources, tokenizer, trained, scratch, are_documents)

    def measure(self, engine: Engine, items: WindowStream, advance: Advance) -> Likelihood | None:
        found = likelihood.measure(engine, items, self.options.batch_size, advance)
        return found if found.windows.count else None

    def summarise(self, measured: Sequence[Likelihood], weights: Sequence[float]) -> Figures:
        return likelihood.summarise(measured, weights)
