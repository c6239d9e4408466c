"""Scoring examples: the loss on their answers, and the model's own answers against those."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from lm.data.token_records import TokenRecord
from lm.evaluation import metrics
from lm.evaluation.intervals import listed
from lm.evaluation.likelihood import Window
from lm.evaluation.measures import accuracy
from lm.evaluation.runner import ROWS_AT_ONCE
from lm.evaluation.scripts import script_of
from lm.inference.engine import Engine
from lm.inference.requests import Generation, GenerationRequest, ScoreRequest, room_after
from lm.tokenizer.base import Tokenizer


def by_prompt(records: Iterable[TokenRecord], limit: int | None) -> list[list[TokenRecord]]:
    """Those with the same prompt are its references, wherever they stand in the table."""
    groups = defaultdict[tuple[int, ...], list[TokenRecord]](list)
    for record in records:
        if (prompt := prompt_of(record)) not in groups and len(groups) == limit:
            continue
        groups[prompt].append(record)
    return list(groups.values())


def answer_windows(
    groups: Sequence[Sequence[TokenRecord]], tokenizer: Tokenizer
) -> Iterator[Window]:
    """A prompt with all its references counts as a document."""
    for group in groups:
        spans = [(record.tokens, *span) for record in group for span in record.answers()]
        for n, (tokens, start, end) in enumerate(spans, start=1):
            size = int(tokenizer.byte_lengths[tokens[start : end - 1]].sum()) + 1  # for the end
            request = ScoreRequest(tuple(tokens[:end].tolist()), end - start)
            yield Window(request, size, ends_document=n == len(spans))


def generate_and_judge(
    engine: Engine,
    groups: Sequence[Sequence[TokenRecord]],
    beams: int,
    max_tokens: int | None,
    batch_size: int | None,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """Of a conversation, the last turn is generated. `advance` hears of each answer."""
    decode, prompts = engine.tokenizer.decode, [prompt_of(group[0]) for group in groups]
    answers = [[r.tokens[slice(*r.answers()[-1])].tolist() for r in group] for group in groups]
    # One limit for all, so that none tells of its own reference's length.
    max_tokens = max_tokens or 8 + max(len(ids) for group in answers for ids in group) * 3 // 2
    requests = [
        GenerationRequest(prompt, min(max_tokens, room_after(prompt, engine.config)), beams=beams)
        for prompt in prompts
    ]
    made: dict[int, Generation] = {}
    for start in range(0, len(requests), ROWS_AT_ONCE):
        for n, generation in engine.generate(requests[start : start + ROWS_AT_ONCE], batch_size):
            made[start + n] = generation
            advance(1)
    texts = [made[n].text.strip() for n in range(len(groups))]
    references = [[decode(ids[:-1]).strip() for ids in group] for group in answers]
    script = script_of(chain(*references))
    words = partial(metrics.plain_words, script=script)
    hits = [
        max(metrics.exact_match(text, reference, words) for reference in accepted)
        for text, accepted in zip(texts, references, strict=True)
    ]
    measures = metrics.translation_measures(texts, references, script) | {
        "exact_match": accuracy(hits),
        "ended": accuracy([answer.finish_reason == "end_of_text" for answer in made.values()]),
    }
    intervals = {name: listed(measure.interval()) for name, measure in measures.items()}
    return {name: measure.value for name, measure in measures.items()} | {
        "intervals": intervals,
        "signatures": metrics.translation_signatures(script, set(map(len, references))),
        "decoding": f"{'greedy' if beams == 1 else f'{beams} beams'}, up to {max_tokens} tokens",
        "generations": [
            {"prompt": decode(prompt), "generation": text, "references": accepted}
            for prompt, text, accepted in zip(prompts, texts, references, strict=True)
        ],
    }


def prompt_of(record: TokenRecord) -> tuple[int, ...]:
    return tuple(record.tokens[: record.answers()[-1][0]].tolist())
