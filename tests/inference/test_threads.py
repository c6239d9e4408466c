import itertools
import time

import pytest

from lm.inference.threads import spread


def test_every_result_arrives_once():
    shares = [range(start, start + 3) for start in range(0, 30, 3)]
    assert sorted(spread(lambda _, share: share, "ab", shares)) == list(range(30))


def test_results_arrive_before_their_share_ends_and_closing_stops_the_work():
    started, ended = [], []

    def work(_, share):
        started.append(share)
        for n in range(1000):
            time.sleep(0.01)
            yield n
        ended.append(share)

    results = spread(work, "ab", range(50))
    assert len(list(itertools.islice(results, 3))) == 3
    results.close()
    assert not ended and len(started) < 50


def test_a_workers_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(spread(lambda _, share: [1 / share], "ab", [1, 0, 2]))
