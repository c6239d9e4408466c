"""That the benchmark runs, and can tell unlike work apart. No speed is tested."""

import re
import subprocess
import sys

import pytest

from bench.contest import Contest, Disagreement, Lap, same_texts, within
from bench.core import same_verdicts
from bench.limits import Limits
from bench.search import climb
from lm import UserError
from tests.helpers import ROOT


def test_rounds_interleave_and_ratios_pair_them_up():
    order, seconds = [], {"lm": [1, 2, 4], "peer": [3, 4, 20]}

    def contestant(name):
        return lambda n: order.append(name) or Lap(seconds[name][n], 2**30, [0.5], flops=1e9)

    contest = Contest("", {name: contestant(name) for name in seconds}, within(0.1, "losses"))
    report = contest.report(contest.run(3), Limits(2e9, 1e9, 4e9))
    assert order == ["lm", "peer", "peer", "lm", "lm", "peer"]
    assert "| lm | 2 (1 to 4) | 1.00 | 25% |  |" in report
    assert "| peer | 4 (3 to 20) | 1.00 | 12% | 3 (2 to 5) |" in report


@pytest.mark.parametrize(
    ("check", "ours", "theirs"),
    [
        (within(0.1, "losses"), [1, 2], [1, 2.2]),
        (within(0.1, "losses"), [1, 2], [1, float("nan")]),
        (same_texts, ["a", "b"], ["a", "c"]),
        (same_texts, ["a", "b"], ["a"]),
        (same_texts, [], []),
        (same_verdicts, {"copa": [True, False]}, {"copa": [False, True]}),
        (same_verdicts, {"copa": [True]}, {"copa": [True], "piqa": [True]}),
    ],
)
def test_outputs_that_differ_are_refused(check, ours, theirs):
    with pytest.raises(Disagreement):
        check([ours], [theirs])


def test_a_failure_may_leave_the_others_their_result():
    def broken(_):
        raise UserError("it failed:\nno compiler")

    contest, failures = Contest("", {"a": broken, "b": lambda _: Lap(1, 0, [])}, same_texts), []
    assert list(contest.run(2, failures)) == ["b"] and failures == ["a failed: no compiler"]
    with pytest.raises(UserError):
        contest.run(1)


@pytest.mark.parametrize(
    ("best", "tried"), [(16, [4, 8, 16, 32]), (4, [4, 8, 2]), (0, [4, 8, 2, 1])]
)
def test_a_search_ends_with_both_neighbours_tried(best, tried):
    assert list(climb(lambda value: abs(value - best), 4, least=1)) == tried


@pytest.mark.slow
def test_the_gpu_mode_at_toy_size(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-m", "bench", "gpu", "--toy"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "passed, 0 failed" in done.stdout and re.search(r"with Muon \| \d", done.stdout)
    assert "PyTorch, compiled: 5 losses agree" in done.stdout or "is left out" in done.stdout
    assert "| 16 | " in done.stdout


def test_a_peer_in_our_own_precision_keeps_the_tighter_check():
    def report(peer_in_bfloat16):
        laps = {
            "lm": [Lap(1, 0, [1.0], in_bfloat16=True)],
            "peer": [Lap(1, 0, [1.005], in_bfloat16=peer_in_bfloat16)],
        }
        tight, loose = within(2e-3, "losses"), within(1e-2, "losses")
        return Contest("", {}, tight, check_across_precisions=loose).report(laps, None)

    assert "agree within 0.005" in report(False)
    with pytest.raises(Disagreement):
        report(True)
