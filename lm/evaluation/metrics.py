"""Comparing a generated text with its references: SQuAD's F1, ROUGE, BLEU and chrF."""

import re
import string
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex
from jaxtyping import Float

from lm.evaluation.intervals import Scores, Totals
from lm.evaluation.measures import Measure, Percentage
from lm.evaluation.scripts import ENGLISH, Script, folded, spaced, unicode_words

WordSplitter = Callable[[str], list[str]]
ROUGE_KINDS = ("rouge1", "rouge2", "rougeLsum")

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SENTENCE_END = regex.compile(
    r"""(?V1)[.!?]+["'”’)\]]*\s+(?=["'“‘(\[]*[A-Z0-9À-Þ[[\p{Lu}\p{Lo}]--\p{Latin}]])"""
    r"|[。！？।؟۔]+[”’」』）]*\s*|\s*\n\s*"
)
_LAST_STOP = re.compile(r"[.。।۔]$")
_ABBREVIATION = re.compile(
    r"\b(?:[A-Z]|[ap]\.m|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Sen|Rep|Gov|Gen|Lt|Col|Sgt|Capt|Rev|No|vs?"
    r"|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)$"
)


def answer_words(text: str, script: Script = ENGLISH) -> list[str]:
    """SQuAD's normalisation: lower case, with no punctuation and no articles."""
    text = text.lower().translate(_NO_PUNCTUATION)
    if not script.is_ascii:
        text = spaced(regex.sub(r"\p{P}", "", folded(text)))
    return re.sub(r"\b(?:a|an|the)\b", " ", text).split()


def plain_words(text: str, script: Script = ENGLISH) -> list[str]:
    """Only letter case, spacing and a last full stop are ignored, so A, -5 and C++ stay so."""
    text = _LAST_STOP.sub("", folded(text).strip())
    return (text if script.is_ascii else spaced(text)).split()


def exact_match(answer: str, reference: str, words: WordSplitter = answer_words) -> float:
    return float(words(answer) == words(reference))


def word_f1(answer: str, reference: str, words: WordSplitter = answer_words) -> float:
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
    found = []
    start = 0
    for end in _SENTENCE_END.finditer(text):
        before = text[max(start, end.start() - 8) : end.start()]
        if not (end.group() == ". " and _ABBREVIATION.search(before)):
            found.append(text[start : end.end()].strip())
            start = end.end()
    return [sentence for sentence in (*found, text[start:].strip()) if sentence]


def rouge(summary: str, reference: str, script: Script = ENGLISH) -> dict[str, float]:
    """F1, with stemming in English. Both texts have a sentence a line."""
    # rouge-score's tokenizer drops all but a to z and digits, which may leave nothing to match.
    is_english = script.is_ascii and bool(re.search("[A-Za-z0-9]", reference))
    scores = _rouge_scorer(is_english).score(reference, summary)
    return {kind: float(scores[kind].fmeasure) for kind in ROUGE_KINDS}


@cache
def _rouge_scorer(is_english: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Given no tokenizer, the scorer logs through absl, which configures the root logger.
    stemming = tokenizers.DefaultTokenizer(use_stemmer=True)
    ours = SimpleNamespace(tokenize=unicode_words)
    return rouge_scorer.RougeScorer(ROUGE_KINDS, tokenizer=stemming if is_english else ours)


@dataclass(frozen=True)
class _CorpusScore(Percentage):
    """The value is sacreBLEU's. `score` is its formula for many samples at once."""

    metric: Any
    fewest_rows = 10

    @property
    def value(self) -> float:
        totals = self.statistics.sum(axis=0).tolist()
        return float(self.metric._compute_score_from_stats(totals).score)


class Bleu(_CorpusScore):
    """A row has the output's length, the reference's, 4 counts of matches, and 4 of n-grams."""

    may_be_normal = False  # A few rows may have all the matching 4-grams.

    def score(self, totals: Totals) -> Scores:
        # With no smoothing, which fades as rows are added: no matching 4-gram may mean none ever.
        precision = _share(totals[..., 2:6], totals[..., 6:]).prod(axis=-1) ** 0.25
        brevity = np.exp(np.minimum(0, 1 - _share(totals[..., 1], totals[..., 0])))
        return np.asarray(100 * brevity * precision)

    def extremes(self) -> Float[np.ndarray, "2 numbers"]:
        output, reference = np.maximum(4, self.typical_row()[:2])
        wrong, right = max(output, reference) - np.arange(4), reference - np.arange(4)
        return np.array(
            [[wrong[0], reference, 0, 0, 0, 0, *wrong], [reference, reference, *right, *right]]
        )


class Chrf(_CorpusScore):
    """For each order, a row has the output's n-grams, the reference's, and their matches."""

    def score(self, totals: Totals) -> Scores:
        output, reference, matches = totals[..., 0::3], totals[..., 1::3], totals[..., 2::3]
        orders = ((output > 0) & (reference > 0)).sum(axis=-1)
        precision = _share(matches, output).sum(axis=-1)
        recall = _share(matches, reference).sum(axis=-1)
        # The F-score in percent, with recall counting twice as much: 100 (1 + 2²) and 2².
        return _share(500 * precision * recall, (4 * precision + recall) * orders)

    def extremes(self) -> Float[np.ndarray, "2 numbers"]:
        typical = self.typical_row()
        output, reference = typical[0::3], np.maximum(1, typical[1::3])
        wrong = np.column_stack([np.maximum(output, reference), reference, 0 * reference])
        return np.array([wrong.ravel(), reference.repeat(3)])


def _share(part: Scores, whole: Scores) -> Scores:
    return np.asarray(part / np.where(whole > 0, whole, np.inf))


def translation_measures(
    outputs: Sequence[str], references: Sequence[str | Sequence[str]], script: Script = ENGLISH
) -> dict[str, Measure]:
    """Corpus scores, from sacreBLEU's counts for each sentence so that they can be resampled."""
    # It wants all first references, then all second ones, with None where an output has no more.
    streams = list(zip_longest(*([r] if isinstance(r, str) else r for r in references)))
    kinds = {"bleu": Bleu, "chrf": Chrf}
    return {
        name: kinds[name](np.array(metric._extract_corpus_statistics(outputs, streams)), metric)
        for name, metric in _translation_metrics(script).items()
    }


def translation_signatures(script: Script, counts: Collection[int] = (1,)) -> dict[str, str]:
    """`counts` are the numbers of references that outputs have."""
    found = _translation_metrics(script)
    for metric in found.values():
        metric.num_refs = max(counts) if min(counts) == max(counts) else -1  # as sacreBLEU does
    return {name: str(metric.get_signature()) for name, metric in found.items()}


def _translation_metrics(script: Script) -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    return {"bleu": BLEU(force=True, tokenize=script.bleu_tokenizer), "chrf": CHRF()}
