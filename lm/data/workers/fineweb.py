"""FineWeb's quality filters, as datatrove has them, in FineWeb's order and with its settings."""

from functools import cache
from typing import Any

from datatrove.data import Document as WebPage
from datatrove.pipeline import filters
from datatrove.pipeline.filters.c4_filters import CITATION_REGEX
from datatrove.utils.word_tokenizers import SpaCyTokenizer, strip_strings

from lm.ingest.sources.base import Document
from lm.ingest.summary import Summary

LONGEST = (
    2_000_000  # characters. No document of 100,000 words is longer, and it must fit in memory.
)
WORDS_REMEMBERED = 100_000
_TOO_LONG = "gopher_long_doc"
_LINES = "lines of under 3 words or of boilerplate"
_REPEATED = "documents that repeat their lines or paragraphs"
_PHRASES = "documents that are largely a few phrases"
# What each rule removes, by datatrove's name for it.
_RULES = {
    **dict.fromkeys(["dup_para_frac", "dup_para_char_frac", "char_dup_ratio"], _REPEATED),
    **dict.fromkeys(["dup_line_frac", "dup_line_char_frac"], _REPEATED),
    **{f"top_{n}_gram": _PHRASES for n in range(2, 5)},
    **{f"duplicated_{n}_n_grams": _PHRASES for n in range(5, 11)},
    "gopher_short_doc": "documents of under 50 words",
    _TOO_LONG: "documents of over 100,000 words",
    "gopher_below_avg_threshold": "documents whose words average under 3 letters",
    "gopher_above_avg_threshold": "documents whose words average over 10 letters",
    "gopher_too_many_hashes": "documents with many # signs",
    "gopher_too_many_ellipsis": "documents with many ellipses",
    "gopher_too_many_end_ellipsis": "documents in which many lines end in an ellipsis",
    "gopher_too_many_bullets": "documents that are nearly all bullet points",
    "gopher_below_alpha_threshold": "documents with much punctuation or many numbers",
    "gopher_enough_stop_words": "documents that lack the commonest English words",
    "lorem_ipsum": "documents with lorem ipsum",
    "curly_bracket": "documents with a curly bracket",
    "too_few_sentences": "documents of under 5 sentences",
    "line_punct_ratio": "documents in which few lines end a sentence",
    "short_line_ratio": "documents that are mostly short lines",
    "list_ratio": "documents that are mostly lists",
}


class _RememberingSpacy(SpaCyTokenizer):  # type: ignore[misc]
    """datatrove has spaCy forget its words after each text, and most of the time goes on learning
    them again. This gives the same tokens, and forgets only when it knows many.
    """

    def word_tokenize(self, text: str) -> list[str]:
        return list(strip_strings([token.text for token in self._parsed(text)]))

    def sent_tokenize(self, text: str) -> list[str]:
        return list(strip_strings([sentence.text for sentence in self._parsed(text).sents]))

    def _parsed(self, text: str) -> Any:
        if len(self.tokenizer.vocab) > WORDS_REMEMBERED:
            self._tokenizer = None
        return self._do_tokenize(text)[0]


@cache
def _filters() -> list[Any]:
    english = _RememberingSpacy("en")
    return [
        filters.GopherRepetitionFilter(language=english),
        filters.GopherQualityFilter(language=english),
        filters.C4QualityFilter(filter_no_terminal_punct=False, language=english),
        filters.FineWebQualityFilter(language=english),
    ]


def filtered(document: Document, summary: Summary) -> Document | None:
    """What is left of a document that is not blank. `summary` is told of the rest."""
    text, size = "", 0
    for piece in document.pieces():
        size += len(piece.encode())
        if len(text) <= LONGEST:
            text += piece
    page = WebPage(text, id=document.place)
    if rule := _TOO_LONG if len(text) > LONGEST else _broken_rule(page):
        summary.removals(_RULES.get(rule, rule)).add(size, document.place, text)
        return None
    kept = {line.strip() for line in page.text.split("\n")}
    for line in filter(None, map(str.strip, text.splitlines())):
        if CITATION_REGEX.sub("", line).strip() not in kept:
            summary.removals(_LINES).add(len(line.encode()), document.place, line)
    return Document.of(page.text, document.place)


def _broken_rule(page: Any) -> str | None:
    """C4's filter also takes lines out of the page."""
    for each in _filters():
        if (verdict := each.filter(page)) is not True:
            return str(verdict[1])
    return None
