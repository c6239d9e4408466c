from unittest.mock import Mock, patch

import pytest

from lm.evaluation.runner import EtaEstimator


@patch("lm.evaluation.runner.monotonic")
def run(rows, clock, reused_rows=0):
    """Ten rows take a minute, and are answered all at once."""
    bar, clock.return_value = Mock(), 0.0
    eta = EtaEstimator(bar, total_cost=rows, max_rows=rows)
    eta.begin("task", cost_per_row=1)
    for _ in range(reused_rows):
        eta.advance(1, reused=True)
    for _ in range(3):
        clock.return_value += 60
        for _ in range(10):
            eta.advance(1, reused=False)
    return bar.update.call_args.args[2]


def test_a_job_of_hours_suggests_a_limit_once(capsys):
    assert run(2000) == pytest.approx(1980 * 6)
    err = capsys.readouterr().err
    assert err.count("--limit 150") == 1 and "3.3 h" in err


def test_reused_answers_do_not_count_as_speed(capsys):
    assert run(2000, reused_rows=1900) == pytest.approx(80 * 6)
    assert capsys.readouterr().err == ""
