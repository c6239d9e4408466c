"""Reading ahead and side by side. Barriers show what overlaps, so nothing here is timed."""

import os
import signal
import subprocess
import sys
import threading
from functools import partial
from itertools import count

import numpy as np
import pytest

from lm.data import read_ahead
from lm.data.batches import Batches
from lm.data.datasets import Windows
from lm.data.mixture import Mixture
from lm.data.packing import Packed
from lm.data.read_ahead import BATCHES_AHEAD, READING_THREADS, ReadAhead, read_all
from lm.data.store import tokens as stored
from lm.data.store.tokens import MARK_KINDS, Span, Tokens
from lm.data.token_records import ANSWER, PROMPT, START
from lm.errors import UserError
from tests.helpers import ROOT, write

PATIENCE = 30  # seconds, after which a test that would hang fails


def disk_delay(monkeypatch, seconds_a_row):
    monkeypatch.setattr(read_ahead, "_seconds_not_computing", count(0, seconds_a_row).__next__)


def shards(name, ids, files=1, vocab_size=1 << 16):
    parts = np.array_split(np.asarray(ids, "<u2"), files)
    paths = [write(f"{name}-{n}", part.tobytes()) for n, part in enumerate(parts)]
    spans = [Span(path, "<u2", 0, len(part)) for path, part in zip(paths, parts, strict=True)]
    return Tokens(spans, vocab_size)


def windows(files=1):
    return Windows(shards("windows", range(4001), files), 4, "")


def packed():
    marks = shards("marks", [START, PROMPT, ANSWER] * 900, vocab_size=MARK_KINDS)
    return Packed(shards("records", range(5000, 7700), 3), marks, 8, "")


def batches_of(dataset, rows):
    def make_batch(examples, seeds):
        return {"tokens": [row["tokens"].tolist() for row in examples], "seeds": seeds}

    return Batches(dataset, make_batch, rows, seed=3)


def test_rows_are_read_in_turn_until_that_has_meant_waiting(monkeypatch):
    reads, own = [threading.get_ident] * 9, threading.get_ident()
    disk_delay(monkeypatch, 0)
    assert read_all(reads) == [own] * 9
    disk_delay(monkeypatch, 0.002)
    assert [thread == own for thread in read_all(reads)] == [True] * 2 + [False] * 7


@pytest.mark.parametrize("use", ["training", "mixture", "validation"])
def test_a_slow_disk_is_asked_for_many_rows_of_one_file_at_once(monkeypatch, use):
    dataset, together, pread = windows(), threading.Barrier(READING_THREADS), os.pread
    dataset[0]  # The first read of a file samples its start too.

    def waiting_for_the_others(*arguments):
        together.wait(PATIENCE)
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", waiting_for_the_others)
    disk_delay(monkeypatch, 1)
    source = Mixture([dataset, dataset], [1, 1]) if use == "mixture" else dataset
    batches = batches_of(source, READING_THREADS)
    batch = next(batches.in_order(999)) if use == "validation" else batches.for_step(1)
    assert np.diff(batch["tokens"]).tolist() == [[1] * 4] * READING_THREADS


@pytest.mark.parametrize("has_pread", [True, False], ids=["pread", "Windows"])
@pytest.mark.parametrize(
    "make",
    [windows, partial(windows, 40), packed, lambda: Mixture([windows(3), packed()], [2, 1])],
    ids=["windows", "more files than stay open", "packed", "mixture"],
)
def test_threads_do_not_change_a_batch(monkeypatch, make, has_pread):
    monkeypatch.setattr(stored, "_OPEN_FILES", 5)
    disk_delay(monkeypatch, 0)
    expected = list(map(batches_of(make(), 100).for_step, range(1, 5)))
    if not has_pread:
        monkeypatch.delattr(os, "pread")
    disk_delay(monkeypatch, 1)
    with ReadAhead(map(batches_of(make(), 100).for_step, range(1, 5))) as ahead:
        np.testing.assert_equal(list(ahead), expected)


def test_a_file_that_one_thread_is_still_sampling_does_not_look_changed_to_another(monkeypatch):
    tokens, together, pread = shards("ids", range(100)), threading.Barrier(2), os.pread
    tokens.read(1, 2)
    os.utime(tokens.spans[0].path, (1, 1))

    def sampling_together(descriptor, size, offset):
        if offset == 0:
            together.wait(PATIENCE)
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", sampling_together)
    disk_delay(monkeypatch, 1)
    np.testing.assert_equal(read_all([partial(tokens.read, n, n + 1) for n in (5, 7)]), [[5], [7]])


def test_the_error_is_that_of_the_first_bad_row_though_a_later_one_fails_sooner(monkeypatch):
    later_failed = threading.Event()

    def read(row):
        if row == 3:
            assert later_failed.wait(PATIENCE)
        if row == 8:
            later_failed.set()
        if row in (3, 8):
            raise UserError(f"row {row}")

    disk_delay(monkeypatch, 1)
    with pytest.raises(UserError, match="row 3"):
        read_all([partial(read, row) for row in range(10)])


def test_a_few_batches_are_read_before_they_are_asked_for_and_no_more():
    read, is_far_ahead = [], threading.Event()

    def note(step):
        read.append(step)
        if step == 1 + BATCHES_AHEAD:
            is_far_ahead.set()
        return step

    with ReadAhead(map(note, count(1))) as ahead:
        assert next(ahead) == 1 and is_far_ahead.wait(PATIENCE) and ahead.is_ready
    ahead._thread.join(PATIENCE)
    assert read == list(range(1, 2 + BATCHES_AHEAD)) and not ahead._thread.is_alive()


def test_an_error_waits_for_its_own_step():
    with ReadAhead(6 // (3 - step) for step in count(1)) as ahead:
        ahead._thread.join(PATIENCE)  # It has failed before the first item is taken.
        assert [next(ahead), next(ahead)] == [3, 6]
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                next(ahead)


def test_ctrl_c_ends_a_process_whose_disk_hangs():
    program = """
import os, signal, threading, time
from lm.data import read_ahead

def hang():
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

read_ahead.SECONDS_BEFORE_THREADS, read_ahead.SECONDS_TO_STOP = -1, 0.01
with read_ahead.ReadAhead(map(read_ahead.read_all, [[hang]])) as ahead:
    next(ahead)
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=PATIENCE)
    assert done.returncode == -signal.SIGINT and b"KeyboardInterrupt" in done.stderr
