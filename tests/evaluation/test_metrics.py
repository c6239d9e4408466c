from functools import partial

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from scipy import stats

from lm.evaluation import measures, metrics
from lm.evaluation.scripts import ENGLISH, script_of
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


# Each has a reference and a near answer, with a space between any two words.
SCRIPTS = {
    "Chinese": ("zh", "小 猫 在 花 园 里 睡 觉", "小 猫 在 花 园 吃 饭", "。"),
    "Japanese": ("char", "猫 は ソ フ ァ ー で 寝 る", "猫 は ソ フ ァ ー に い る", "。"),
    "Thai": ("char", "แ ม ว น อ น ที่ บ้ า น", "แ ม ว กิ น ที่ บ้ า น", ""),
    "Korean": ("char", "고양이가 정원에서 잔다", "고양이가 정원에서 먹는다", "."),
    "Russian": ("13a", "кошка спит в нашем саду", "кошка спит в нашем доме", "."),
    "Arabic": ("13a", "القطة تنام في حديقة البيت", "القطة تنام في حديقة المدرسة", "."),
    "Hindi": ("13a", "बिल्ली बगीचे में सोती है", "बिल्ली बगीचे में सीती है", "।"),
    "short Greek": ("char", "καλή γάτα", "καλή μέρα", ""),
}


@pytest.mark.parametrize("language", SCRIPTS)
def test_every_script_is_scored_as_its_words_would_be_in_english(language):
    tokenizer, *spaced, stop = SCRIPTS[language]
    space = "" if language in ("Chinese", "Japanese", "Thai") else " "
    reference, near = (text.replace(" ", space) + stop for text in spaced)
    script = script_of([reference])
    assert f"|tok:{tokenizer}|" in metrics.translation_signatures(script)["bleu"]
    bleu = metrics.translation_measures([reference, near], [reference] * 2, script)["bleu"]
    expected = sacrebleu.corpus_bleu([near], [[reference]], tokenize=tokenizer).score
    assert [bleu.take([n]).value for n in (0, 1)] == pytest.approx([100, expected])

    words = " ".join(spaced).split()
    numbered = [" ".join(str(words.index(word)) for word in text.split()) for text in spaced]
    theirs = RougeScorer(metrics.ROUGE_KINDS, tokenizer=DefaultTokenizer()).score(*numbered)
    assert metrics.rouge(near, reference, script) == {k: v.fmeasure for k, v in theirs.items()}
    assert set(metrics.rouge(reference, reference, script).values()) == {1}
    for split in (metrics.plain_words, metrics.answer_words):
        ours = partial(split, script=script)
        assert metrics.word_f1(near, reference, ours) == pytest.approx(theirs["rouge1"].fmeasure)
        assert metrics.exact_match(reference.removesuffix(stop), reference, ours) == 1
    if stop:
        first = reference.capitalize()
        assert metrics.sentences(first + space + first) == [first, first]


def test_a_few_foreign_names_leave_english_as_it_is():
    assert script_of([prose(30), "Beyoncé sang in 北京."]) == ENGLISH
    assert metrics.rouge("北京", "北京")["rouge1"] == 1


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
