from unittest.mock import Mock

import pytest

from lm.zeroshot.pace import Pace


def run(rows, reused_rows=0):
    """Ten rows take a minute, and are answered all at once."""
    bar, now = Mock(), [0.0]
    pace = Pace(bar, total_cost=rows, most_rows=rows, clock=lambda: now[0])
    pace.begin("task", cost_per_row=1)
    for _ in range(reused_rows):
        pace.advance(1, reused=True)
    for _ in range(3):
        now[0] += 60
        for _ in range(10):
            pace.advance(1, reused=False)
    return bar.update.call_args.args[2]


def test_a_job_of_hours_suggests_a_limit_once(capsys):
    assert run(2000) == pytest.approx(1980 * 6)
    err = capsys.readouterr().err
    assert err.count("--limit 150") == 1 and "3.3 h" in err


def test_reused_answers_do_not_count_as_speed(capsys):
    assert run(2000, reused_rows=1900) == pytest.approx(80 * 6)
    assert capsys.readouterr().err == ""
