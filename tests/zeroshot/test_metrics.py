import numpy as np
import pytest
import sacrebleu
from scipy import stats

from lm.zeroshot import measures, metrics
from tests.helpers import prose


def test_squad_normalisation_and_f1():
    assert metrics.exact_match("The  U.S.A.!", "usa") == 1
    assert metrics.exact_match("theory", "ory") == 0
    assert metrics.word_f1("a red red ball", "the red box") == pytest.approx(2 * 1 / (3 + 2))
    assert (metrics.word_f1("", "the"), metrics.word_f1("", "cat")) == (1, 0)


@pytest.mark.parametrize(
    ("references", "expected"), [("xyyy", 0.75), ("xxyy", 1), ("yyyy", 0), ("x", 1)]
)
def test_coqa_leaves_one_reference_out(references, expected):
    assert metrics.leave_one_out(metrics.exact_match, "x", list(references)) == expected


def test_rouge_lsum_ignores_sentence_order_and_stems():
    assert metrics.rouge("a b\nc d", "c d\na b")["rougeLsum"] == 1
    assert metrics.rouge("running dogs", "runs dog")["rouge1"] == 1


def test_sentences():
    text = 'Mr. Poe of the U.S. Navy paid $3.50. "Why?" He left!\nno more'
    expected = ["Mr. Poe of the U.S. Navy paid $3.50.", '"Why?"', "He left!", "no more"]
    assert metrics.sentences(text) == expected


def test_bleu_and_chrf_equal_sacrebleus_on_any_subset():
    references = [prose(12, seed).replace("\n", "") for seed in range(20)]
    outputs = [text if n % 2 else text[20:] + " no" for n, text in enumerate(references)]
    found = metrics.translation_measures(outputs, references)
    for rows in (range(20), [0, 0, 3, 8]):
        ours, theirs = [outputs[n] for n in rows], [[references[n] for n in rows]]
        assert found["bleu"].take(rows).value == pytest.approx(
            sacrebleu.corpus_bleu(ours, theirs).score
        )
        assert found["chrf"].take(rows).value == pytest.approx(
            sacrebleu.corpus_chrf(ours, theirs).score
        )
    for measure in found.values():  # The formulas that intervals use are sacreBLEU's.
        assert measure.score(measure.statistics.sum(axis=0)) == pytest.approx(measure.value)
        assert measure.score(measure.extremes()) == pytest.approx([0, 100])
    low, high = found["bleu"].interval()
    assert 0 < low < found["bleu"].value < high < 100


@pytest.mark.parametrize("hits", [0, 7, 50])
def test_accuracy_has_clopper_and_pearsons_interval(hits):
    expected = stats.binomtest(hits, 50).proportion_ci(method="exact")
    found = measures.accuracy([1] * hits + [0] * (50 - hits)).interval()
    assert found == pytest.approx(100 * np.array(expected), abs=1e-4)


def test_a_mean_of_many_rows_has_the_normal_interval():
    values = np.random.default_rng(0).random(400)
    expected = stats.norm.interval(0.95, 100 * values.mean(), 100 * stats.sem(values))
    assert measures.percentage(values.tolist()).interval() == pytest.approx(expected, abs=0.3)


def test_turns_of_one_story_are_resampled_together():
    by_story = measures.percentage([0, 10] * 10, [10] * 20).interval()
    by_turn = measures.percentage([0, 1] * 100).interval()
    assert np.ptp(by_story) > 2.5 * np.ptp(by_turn)


def test_pairing_finds_a_gap_that_separate_intervals_hide():
    random = np.random.default_rng(0)
    base = 0.9 * random.random(100)
    worse, better = (
        measures.percentage(v.tolist()) for v in (base, base + 0.04 * random.random(100))
    )
    assert better.interval()[0] < worse.interval()[1]
    low, high = measures.paired_interval(better, worse)
    assert 1.5 < low < better.value - worse.value < high < 2.5


def test_rows_that_all_agree_claim_no_certainty():
    zeros = measures.percentage([0.0] * 5)
    assert zeros.interval()[1] > 40 and measures.paired_interval(zeros, zeros)[0] < -40


def test_accuracy_on_the_most_confident():
    hits = [0] * 149 + [1]
    assert measures.confident_accuracy(hits, range(150), 0.01).value == 50
