"""Fitting a task's prompt into a model's context, and making it a request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lm.inference.requests import GenerationRequest, Sampling, ScoreRequest, score_request
from lm.tokenizer.base import Tokenizer

GREEDY = Sampling(temperature=0)
Shortening = Literal["dropped_examples", "cut_text", "cut_generation"]


@dataclass(frozen=True)
class Query:
    request: GenerationRequest | ScoreRequest
    prompt: str  # what the model sees, after any shortening
    shortened: frozenset[Shortening] = frozenset()
    lost_bytes: int = 0  # of a whole document, those that have no token


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    context: int

    def translation(self, source: tuple[int, ...]) -> Query:
        """For an encoder-decoder, whose target has the decoder's whole context."""
        kept = source[: self.context - 1]
        changes = _shortenings(cut_text=kept != source)
        return Query(GenerationRequest(kept, self.context), self.tokenizer.decode(kept), changes)

    def budget(self, max_tokens: int) -> int:
        return min(max_tokens, self.context // 2)

    def cut(self, text: str, cue: str, max_tokens: int) -> tuple[list[int], list[int], bool]:
        """The tokens of `text` and `cue`, and whether the text's end was cut to leave room."""
        room = self.context - self.budget(max_tokens)
        body = [*self.tokenizer.prefix, *self.tokenizer.encode(text)]
        tail = self.tokenizer.encode_after(text, cue)
        return body[: max(0, room - len(tail))], tail[-room:], len(body) + len(tail) > room

    def generation(
        self,
        tokens: Sequence[int],
        max_tokens: int,
        *,
        stop: tuple[str, ...] = (),
        sampling: Sampling = GREEDY,
        seed: tuple[int, ...] = (0,),
        dropped: bool = False,
        cut: bool = False,
    ) -> Query:
        budget = self.budget(max_tokens)
        prompt = tuple(tokens) or (self.tokenizer.end_of_text,)
        request = GenerationRequest(prompt, budget, sampling, stop, seed)
        changes = _shortenings(
            dropped_examples=dropped, cut_text=cut, cut_generation=budget < max_tokens
        )
        return Query(request, self.tokenizer.decode(tokens), changes)

    def answer(
        self,
        question: str,
        cue: str,
        max_tokens: int,
        *,
        passage: str = "",
        examples: Sequence[str] = (),
        stop: tuple[str, ...] = ("\n",),
    ) -> Query:
        """Greedy generation after passage, examples, question and cue.

        What does not fit goes in this order: the oldest examples, the passage's end, the
        question's end. The cue stays.
        """
        room = self.context - self.budget(max_tokens)
        lead = f"{passage}\n\n" if passage else ""
        for dropped in range(len(examples) + 1):
            text = lead + "".join(examples[dropped:]) + question + cue
            tokens = self.tokenizer.encode_prompt(text)
            if len(tokens) <= room:
                return self.generation(tokens, max_tokens, stop=stop, dropped=dropped > 0)
        body, tail, _ = self.cut(passage, f"\n\n{question}{cue}", max_tokens)
        if len(body) <= len(self.tokenizer.prefix):
            body, tail, _ = self.cut(question, cue, max_tokens)
        return self.generation(body + tail, max_tokens, stop=stop, dropped=bool(examples), cut=True)

    def choices(
        self, pairs: Sequence[tuple[str, str]], examples: Sequence[str] = ()
    ) -> list[Query]:
        """Scores each (context, continuation) after the same examples: as many as fit them all.

        A context that is still too long loses its start, so the words before the answer stay.
        """
        for dropped in range(len(examples) + 1):
            lead = "".join(examples[dropped:])
            requests = [
                score_request(self.tokenizer, lead + before, after) for before, after in pairs
            ]
            cut = max(len(request.tokens) for request in requests) > self.context + 1
            if not cut:
                break
        queries = []
        for request in requests:
            seen = request.tokens[-self.context - 1 : len(request.tokens) - request.scored]
            changes = _shortenings(dropped_examples=dropped > 0, cut_text=cut)
            queries.append(Query(request, self.tokenizer.decode(seen), changes))
        return queries

    def document(self, text: str, stride: int | None) -> Query:
        """Scores all of a text, in as many windows as it takes."""
        request = score_request(self.tokenizer, "", text, stride)
        return Query(request, "", lost_bytes=self.tokenizer.lost_bytes(text, request.tokens))


def _shortenings(
    *, dropped_examples: bool = False, cut_text: bool = False, cut_generation: bool = False
) -> frozenset[Shortening]:
    happened: dict[Shortening, bool] = {
        "dropped_examples": dropped_examples,
        "cut_text": cut_text,
        "cut_generation": cut_generation,
    }
    return frozenset(name for name in happened if happened[name])
