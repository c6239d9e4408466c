"""Scoring prompts with answers: the loss on those, and the model's own answers against them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

from lm.config.schema import Config
from lm.data.formats.answers import Answers
from lm.data.inputs import Inputs
from lm.data.packing import MOST_TOO_LONG, Packed
from lm.data.store.manifest import Store
from lm.data.token_records import SECOND, TokenRecord
from lm.errors import Caution, UserError
from lm.evaluation import likelihood, metrics
from lm.evaluation.figures import Figures
from lm.evaluation.intervals import listed
from lm.evaluation.likelihood import Likelihood, ScoredWindow
from lm.evaluation.measures import accuracy
from lm.evaluation.runner import ROWS_AT_ONCE
from lm.evaluation.scoring import seen
from lm.evaluation.scoring.base import Advance, Material, Scorer
from lm.evaluation.scripts import script_of
from lm.inference.engine import Engine
from lm.inference.requests import Generation, GenerationRequest, ScoreRequest
from lm.ingest.summary import Tally
from lm.runtime.progress import Activity

References = Sequence[TokenRecord]  # the examples that have one prompt
PromptGroups = Sequence[References]

_HOW = "each answer and its end token, after its prompt"
_SPARE_TOKENS = 8  # that an answer may take beyond one and a half times the longest reference


class AnswerScorer(Scorer[Answers, PromptGroups, Likelihood]):
    def read_sources(self) -> Material[PromptGroups]:
        tally = Tally(self.format.data.skip_broken)
        inputs = self.open_sources(tally)
        with Activity("reading the examples"):
            sources = {
                name: self._by_prompt(self._fitting(each, tally)) for name, each in inputs.items()
            }
        tally.check_little_is_lost()
        protocol = {"scoring": _HOW, "documents_are": "prompt"}
        return Material(sources, protocol, self._bytes_of(sources), notes=tally.summary.notes)

    def _fitting(self, inputs: Inputs, tally: Tally) -> Iterator[TokenRecord]:
        context = self.model.config.context
        tokenizer = self.format.tokenizer_for(self.model.tokenizer)
        total = too_long = 0
        for source in inputs.sources:
            for example, records in self.format.read_records(source, tally, tokenizer):
                for record in records:
                    total += 1
                    if self.format.places(record.sizes) <= context:
                        yield record
                    else:
                        too_long += 1
                        tally.skipped(f"examples beyond the context of {context:,}", example.place)
        if too_long > MOST_TOO_LONG * total and not self.format.data.skip_broken:
            raise UserError(
                f"{too_long:,} of {total:,} examples are longer than the model's context of "
                f"{context:,}, so a score would be of the short ones alone. To take that, add "
                "--skip-broken."
            )

    def read_validation(self, store: Store, config: Config) -> Material[PromptGroups]:
        datasets, weights = self.validation_rows(store, config)
        sources = {}
        how = _HOW
        cautions: list[str] = []
        for each in datasets.validation:
            rows = cast(Packed, each.dataset)
            records = (_first_answer(rows.record(n)) for n in rows.fitting.tolist())
            sources[each.name] = self._by_prompt(records)
            if rows.too_long:
                cautions.append(
                    Caution(
                        f"{rows.too_long:,} of the {len(rows.sizes):,} validation examples of "
                        f"{each.name} have more than {rows.length:,} tokens, and are not scored."
                    )
                )
            if rows.record_sizes.second.any():
                how = f"{_HOW}, and not the second answer that an example may have"
        protocol = {"scoring": f"the validation set: {how}", "documents_are": "prompt"}
        return Material(sources, protocol, self._bytes_of(sources), weights, lambda: cautions)

    def _by_prompt(self, records: Iterable[TokenRecord]) -> PromptGroups:
        """Those with the same prompt are its references, wherever they stand in the table."""
        groups = defaultdict[tuple[int, ...], list[TokenRecord]](list)
        for record in records:
            prompt = _prompt_of(record)
            if prompt in groups or len(groups) != self.options.limit:
                groups[prompt].append(record)
        return list(groups.values())

    def _bytes_of(self, sources: Mapping[str, PromptGroups]) -> int:
        return sum(window.bytes for groups in sources.values() for window in self._windows(groups))

    def _windows(self, groups: PromptGroups) -> Iterator[ScoredWindow]:
        """A prompt with all its references counts as a document, and an end token as a byte."""
        byte_lengths = self.model.tokenizer.byte_lengths
        for group in groups:
            spans = [(record.tokens, *span) for record in group for span in record.answers()]
            for n, (tokens, start, end) in enumerate(spans, start=1):
                size = int(byte_lengths[tokens[start : end - 1]].sum()) + 1
                request = ScoreRequest(tuple(tokens[:end].tolist()), end - start)
                yield ScoredWindow(request, size, ends_document=n == len(spans))

    def divide(
        self, material: Material[PromptGroups], trained: seen.Trained, scratch: Path
    ) -> tuple[Mapping[str, PromptGroups], Mapping[str, PromptGroups]]:
        tokenizer = self.model.tokenizer
        return seen.divide_examples(material.sources, list, "answers", tokenizer, trained, scratch)

    def measure(self, engine: Engine, items: PromptGroups, advance: Advance) -> Likelihood | None:
        found = likelihood.measure(engine, self._windows(items), self.options.batch_size, advance)
        return found if found.windows.count else None

    def summarise(self, measured: Sequence[Likelihood], weights: Sequence[float]) -> Figures:
        return likelihood.summarise(measured, weights)

    def add_totals(
        self,
        figures: Figures,
        protocol: dict[str, Any],
        engine: Engine,
        items: Sequence[PromptGroups],
    ) -> None:
        groups = list(chain.from_iterable(items))
        figures["examples"] = sum(map(len, groups))
        if not self.options.generate:
            return
        # One limit serves all, so that none tells of its own reference's length.
        longest = max(len(_last_answer(record)) for group in groups for record in group)
        max_tokens = self.options.max_tokens or _SPARE_TOKENS + longest * 3 // 2
        beams = self.options.beams or 1
        judged = _judge(engine, groups, self._generate(engine, groups, beams, max_tokens))
        judged["intervals"] = figures["intervals"] | judged["intervals"]
        figures.update(judged)
        search = "greedy" if beams == 1 else f"{beams} beams"
        protocol.setdefault("decoding", f"{search}, up to {max_tokens} tokens")
        protocol.setdefault("signatures", judged["signatures"])

    def _generate(
        self, engine: Engine, groups: PromptGroups, beams: int, max_tokens: int
    ) -> list[Generation]:
        """Of a conversation, the last turn is generated."""
        requests = []
        for group in groups:
            prompt = _prompt_of(group[0])
            room = engine.config.room_after(len(prompt))
            requests.append(GenerationRequest(prompt, min(max_tokens, room), beams=beams))
        made: dict[int, Generation] = {}
        with Activity("generating", len(groups)) as activity:
            for start in range(0, len(requests), ROWS_AT_ONCE):
                some = requests[start : start + ROWS_AT_ONCE]
                for n, generation in engine.generate(some, self.options.batch_size):
                    made[start + n] = generation
                    activity.advance(1)
        return [made[n] for n in range(len(requests))]


def _judge(engine: Engine, groups: PromptGroups, generations: Sequence[Generation]) -> Figures:
    decode = engine.tokenizer.decode
    texts = [generation.text.strip() for generation in generations]
    references = [[decode(_last_answer(each)[:-1]).strip() for each in group] for group in groups]
    script = script_of(chain.from_iterable(references))
    words = partial(metrics.plain_words, script=script)
    hits = [
        max(metrics.exact_match(text, reference, words) for reference in accepted)
        for text, accepted in zip(texts, references, strict=True)
    ]
    measures = metrics.translation_measures(texts, references, script) | {
        "exact_match": accuracy(hits),
        "ended": accuracy([each.finish_reason == "end_of_text" for each in generations]),
    }
    return Figures(
        bleu=measures["bleu"].value,
        chrf=measures["chrf"].value,
        exact_match=measures["exact_match"].value,
        ended=measures["ended"].value,
        intervals={name: listed(measure.interval()) for name, measure in measures.items()},
        signatures=metrics.translation_signatures(script, set(map(len, references))),
        generations=[
            {"prompt": decode(_prompt_of(group[0])), "generation": text, "references": accepted}
            for group, text, accepted in zip(groups, texts, references, strict=True)
        ],
    )


def _first_answer(record: TokenRecord) -> TokenRecord:
    """A plug-in's format may store a second answer, such as a rejected one, with the first."""
    kept = record.marks != SECOND
    return TokenRecord(record.tokens[kept], record.marks[kept])


def _prompt_of(record: TokenRecord) -> tuple[int, ...]:
    start, _ = record.answers()[-1]
    return tuple(record.tokens[:start].tolist())


def _last_answer(record: TokenRecord) -> list[int]:
    """With its end token."""
    start, end = record.answers()[-1]
    return list(record.tokens[start:end].tolist())
