"""Comparing a generated text with its references: SQuAD's F1, ROUGE, BLEU and chrF."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from lm.zeroshot.measures import Measure, Statistics

Words = Callable[[str], list[str]]
ROUGE_KINDS = ("rouge1", "rouge2", "rougeLsum")

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SENTENCE_END = re.compile(r"""[.!?]+["'”’)\]]*\s+(?=["'“‘(\[]*[A-Z0-9À-Þ])|\s*\n\s*""")
_ABBREVIATION = re.compile(
    r"\b(?:[A-Z]|[ap]\.m|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Sen|Rep|Gov|Gen|Lt|Col|Sgt|Capt|Rev|No|vs?"
    r"|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)$"
)


def answer_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, with no punctuation and no articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def plain_words(text: str) -> list[str]:
    """Only letter case, spacing and a last full stop are ignored, so A, -5 and C++ stay so."""
    return text.casefold().strip().removesuffix(".").split()


def exact_match(answer: str, reference: str, words: Words = answer_words) -> float:
    return float(words(answer) == words(reference))


def word_f1(answer: str, reference: str, words: Words = answer_words) -> float:
    ours, theirs = Counter(words(answer)), Counter(words(reference))
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else 1.0


def leave_one_out(
    metric: Callable[[str, str], float], answer: str, references: Sequence[str]
) -> float:
    """CoQA's rule, which lets a model be compared with a person who wrote one of the references."""
    scores = [metric(answer, reference) for reference in references]
    if len(scores) == 1:
        return scores[0]
    return sum(max(scores[:n] + scores[n + 1 :]) for n in range(len(scores))) / len(scores)


def sentences(text: str) -> list[str]:
    found, start = [], 0
    for end in _SENTENCE_END.finditer(text):
        before = text[max(start, end.start() - 8) : end.start()]
        if not (end.group() == ". " and _ABBREVIATION.search(before)):
            found.append(text[start : end.end()].strip())
            start = end.end()
    return [sentence for sentence in (*found, text[start:].strip()) if sentence]


def rouge(summary: str, reference: str) -> dict[str, float]:
    """F1 with stemming. Both texts have a sentence a line."""
    scores = _rouge_scorer().score(reference, summary)
    return {kind: float(scores[kind].fmeasure) for kind in ROUGE_KINDS}


@cache
def _rouge_scorer() -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Given no tokenizer, the scorer logs through absl, which configures the root logger.
    return rouge_scorer.RougeScorer(ROUGE_KINDS, tokenizer=tokenizers.DefaultTokenizer(True))


def translation_measures(
    outputs: Sequence[str], references: Sequence[str | Sequence[str]]
) -> dict[str, Measure]:
    """Corpus scores, from sacreBLEU's counts for each sentence so that they can be resampled."""
    # It wants all first references, then all second ones, with None where an output has no more.
    streams = list(zip_longest(*([r] if isinstance(r, str) else r for r in references)))

    def measure(metric: Any) -> Measure:
        def reduce(rows: Statistics) -> float:
            return float(metric._compute_score_from_stats(rows.sum(axis=0).tolist()).score)

        return Measure(np.array(metric._extract_corpus_statistics(outputs, streams)), reduce)

    return {name: measure(metric) for name, metric in _translation_metrics().items()}


def translation_signatures() -> dict[str, str]:
    return {name: str(metric.get_signature()) for name, metric in _translation_metrics().items()}


def _translation_metrics() -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    # One reference a sentence; the signature is unavailable until a metric has seen that.
    return {"bleu": BLEU(force=True, references=[[""]]), "chrf": CHRF(references=[[""]])}
