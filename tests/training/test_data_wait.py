"""What a run logs and says of the time that it waits for batches. The clock is made up."""

from types import SimpleNamespace

import pytest

import lm
from lm.data.batches import Batches
from lm.data.read_ahead import ReadAhead
from lm.planning.layout import Layout
from lm.training.control import trainer
from lm.training.logs import monitor
from tests.helpers import column, prose, saved, train_quickly, write


@pytest.fixture(autouse=True)
def corpus():
    write("corpus.txt", prose(150))


@pytest.mark.slow
def test_each_step_logs_its_own_wait_but_not_the_time_that_the_devices_were_busy(
    monkeypatch, capsys
):
    clock, waits, tracked = [0], [2, 0, 40, 0, 50, 1], []
    left = iter(waits)

    class SlowDisk(ReadAhead):
        is_ready = False

        def __next__(self):
            clock[0] += next(left)
            return super().__next__()

    def finish_steps(running):
        clock[0] += 7 * len(running)

    for module in (trainer, monitor):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[0] + 0.0))
    monkeypatch.setattr(trainer, "ReadAhead", SlowDisk)
    monkeypatch.setattr(trainer, "jax", SimpleNamespace(block_until_ready=finish_steps))
    monkeypatch.setattr(Layout, "steps_ahead", 1)  # as on an accelerator
    record_step = monitor.Monitor.record_step

    def taking_a_second(*arguments):
        clock[0] += 1
        record_step(*arguments)

    monkeypatch.setattr(monitor.Monitor, "record_step", taking_a_second)
    monkeypatch.setattr(monitor, "open_trackers", lambda *_: [lambda _, row: tracked.append(row)])
    train_quickly()
    assert column("run", "data_wait_seconds") == waits
    assert [row["data_wait_seconds"] for row in tracked if "loss" in row] == waits
    assert clock[0] == sum(waits) + 5 * 7 + 6
    assert capsys.readouterr().err.count("training waited for data") == 1


@pytest.mark.parametrize(
    ("waits", "said"),
    [
        ([0.09] * 100, []),
        ([1, 1] + [0] * 100, []),
        ([0] * 900 + [0.5] * 100, ["15 s of the last 30 s"]),
    ],
    ids=["a little", "at the start", "from some step on"],
)
def test_much_waiting_is_pointed_out_once(capsys, waits, said):
    watch = monitor.DataWaits()
    for waited in waits:
        watch.observe(1, waited)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split("for data for ")[1].split(".")[0] for line in lines] == said


@pytest.mark.slow
def test_a_batch_that_cannot_be_read_costs_none_of_the_steps_before_it(monkeypatch):
    for_step = Batches.for_step

    def failing(self, step, rows):
        if step == 4:
            raise lm.UserError("The tokens are gone.")
        return for_step(self, step, rows)

    monkeypatch.setattr(Batches, "for_step", failing)
    with pytest.raises(lm.UserError, match="tokens are gone"):
        train_quickly()
    assert saved("run")[0] == 3 and column("run", "step") == [1, 2, 3]
