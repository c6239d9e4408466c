import numpy as np
import pytest
from scipy import stats

from bench import coverage
from lm.evaluation import classification, intervals, likelihood, measures, metrics
from lm.inference.requests import ScoreRequest
from tests.helpers import prose, uniform_engine


def source(losses, tokens=100, windows=1):
    """Documents with these losses a token."""
    found = likelihood.Likelihood()
    for loss, size in np.broadcast(losses, tokens):
        unit = size * np.array([loss, 1.0, 4.0])
        found.documents.add(windows * unit)
        for _ in range(windows):
            found.windows.add(unit)
    return found


def around(*sources, weights=()):
    return likelihood.summarise(sources, weights)["intervals"]["loss"]


def classified(true, said, count=2):
    return classification.summarise(np.eye(count)[said], np.array(true), [*"abcdef"[:count]])


def test_windows_of_a_few_documents_give_no_interval():
    losses = np.linspace(2, 4, 30)
    assert around(source([3.0], windows=2)) is around(source(losses[:29], windows=50)) is None
    assert around(source(losses, tokens=[10_000] + [100] * 29)) is None
    assert around(source(losses), source([3.0]), weights=(1, 1)) is None
    assert around(source(losses), source([3.0]), weights=(1, 0)) == pytest.approx(
        around(source(losses))
    )
    assert around(*(source([loss]) for loss in losses)) == pytest.approx(around(source(losses)))


def test_even_documents_have_students_interval_with_its_upper_end_on_a_log_scale():
    losses = np.linspace(2, 4, 40)
    low, high = stats.ttest_1samp(losses, 0).confidence_interval()
    assert around(source(losses)) == pytest.approx([low, 3 * np.exp((high - 3) / 3)])


def test_many_documents_keep_their_interval_in_flat_memory():
    losses = np.random.default_rng(0).normal(3, 0.5, 10_000)
    many, expected = source(losses), stats.ttest_1samp(losses, 0).confidence_interval()
    assert (many.documents.count, len(many.documents.groups)) == (10_000, likelihood.MOST_GROUPS)
    assert around(many) == pytest.approx(list(expected), abs=0.03 * np.ptp(expected))


def test_a_stream_is_grouped_where_its_documents_end():
    pieces = [(1, 2), (2, 0), *[(0, 1), (1, 1)] * 4]
    windows = (likelihood.ScoredWindow(ScoreRequest((0, *piece), 2), 2) for piece in pieces)
    grouped = list(likelihood.grouped_by_document(windows, 0))
    assert [n for n, window in enumerate(grouped) if window.ends_document] == [1, 8]
    found = likelihood.measure(uniform_engine(), grouped, None, lambda _: None)
    assert found.documents.groups[:, likelihood.TOKENS].tolist() == [4, 14, 2]


def test_five_rows_have_an_interval_that_covers_or_none():
    assert np.isnan(measures.perplexity([-1, -2, -3, -4, -5], [1] * 5).interval()).all()
    texts = [prose(12, seed) for seed in range(5)]
    for measure in metrics.translation_measures(texts, texts).values():
        assert intervals.listed(measure.interval()) is None
    scores = measures.percentage(np.random.default_rng(0).beta(1, 8, 5000).tolist())
    covered, given, _ = coverage.simulate(coverage.of_measure("", "", (), scores), 5, 300, 0)[""]
    assert covered >= 0.95 * given and given == 300


@pytest.mark.parametrize("size", [1, 5, 10, 50])
def test_accuracy_covers_every_true_share(size):
    assert coverage.least_coverage_of_accuracy(size) >= 0.95


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_the_bounded_bootstrap_of_a_share_is_the_exact_interval(hits):
    expected = 100 * np.array(stats.binomtest(hits, 20).proportion_ci())
    found = measures.percentage([1] * hits + [0] * (20 - hits)).interval()
    assert found == pytest.approx(expected, abs=2)


def test_ten_right_labels_claim_no_certainty():
    found = classified([0, 1] * 5, [0, 1] * 5)["intervals"]
    assert found["accuracy"] == pytest.approx([100 * 0.025**0.1, 100])
    jaccard = 0.025**0.2  # F1 rises with the share of hits among the rows that have or get a 1.
    assert found["f1"] == pytest.approx([200 * jaccard / (1 + jaccard), 100], abs=3)
    assert 30 < found["matthews"][0] < 60 and found["matthews"][1] == pytest.approx(100)


def test_constant_answers_and_rare_labels():
    found = classified([0, 1] * 10, [0] * 20)["intervals"]
    assert found["matthews"][0] < -20 < 20 < found["matthews"][1] and found["f1"][1] > 30
    assert classified([0] * 20, [0] * 20)["intervals"]["matthews"] is None
    rare = [0, 1] * 50 + [2] * 9
    assert classified(rare, rare, 3)["intervals"]["f1"] is None
    assert classified([*rare, 2], [*rare, 2], 3)["intervals"]["f1"][0] < 96


def test_rows_that_all_agree_leave_room_for_a_difference():
    texts = [prose(12, seed) for seed in range(40)]
    same = [
        measures.accuracy([1] * 40),
        measures.perplexity(np.linspace(-1, -5, 40), [1] * 40),
        *metrics.translation_measures(texts, texts).values(),
        metrics.translation_measures([""] * 40, texts)["chrf"],
    ]
    for measure in same:
        low, high = measures.paired_interval(measure, measure)
        assert low < -1 and high > 1


def test_a_paired_difference_in_bits_has_students_interval():
    random = np.random.default_rng(0)
    first = random.normal(300, 30, 500)
    second = first + random.normal(5, 10, 500)
    expected = stats.ttest_rel(first, second).confidence_interval() / (100 * np.log(2))
    found = measures.paired_interval(*(measures.bits(-x, [100] * 500) for x in (first, second)))
    assert found == pytest.approx(expected, abs=0.01 * np.ptp(expected))


@pytest.mark.parametrize(
    ("kind", "population", "size", "trials"),
    [
        ("lm score", "lognormal lengths, sigma 1.5", 30, 1500),
        ("lm score", "tuned answers, 4% wrong", 30, 300),
        ("lm score", "two sources, weighted 3 to 1", 60, 1000),
        ("mean", "beta(0.3, 3)", 20, 1500),
        ("accuracy, paired", "1% of rows redrawn", 20, 200),
        ("classifier", "even labels, 99% right", 10, 150),
        ("classifier", "a label in 5% of rows", 50, 150),
    ],
)
def test_coverage_from_few_rows(kind, population, size, trials):
    case = next(c for c in coverage.synthetic() if c[:2] == (kind, population))
    for covered, given, _ in coverage.simulate(case, size, trials, seed=0).values():
        assert given > trials / 3 and covered >= coverage.REQUIRED * given
