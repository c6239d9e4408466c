"""Dividing a corpus's files, or a data set's shards, among tasks.

The plan depends on the corpus alone, so a job can be resumed with any number of workers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lm.data.inputs import Source
from lm.files import digest

FEWEST_TASKS = 8  # if there are that many files
USUAL_TASKS = 512
SMALL_TASK = 8_000_000  # bytes, in which starting a task costs little
LARGE_TASK = 1_000_000_000  # bytes, which it is no great loss to read again
MOST_TASKS_OF_A_DATA_SET = 4096


class Portion(NamedTuple):
    """What one task reads: some parts that follow one another, such as files."""

    source: int
    text: int  # among that source's
    first: int
    stop: int
    sizes: str  # a hash of the parts' sizes, by which a worker knows that it sees the same files


def plan_portions(sources: Sequence[Source]) -> list[Portion]:
    """In the order in which one process would read them."""
    total = sum(source.text_bytes for source in sources)
    wanted = min(total / FEWEST_TASKS, max(total / USUAL_TASKS, SMALL_TASK), LARGE_TASK)
    portions = []
    for source_number, source in enumerate(sources):
        for text_number, text in enumerate(source.text):
            sizes = text.part_sizes()
            portions += [
                Portion(source_number, text_number, first, stop, digest(sizes[first:stop]))
                for first, stop in _groups(sizes, wanted)
            ]
    return portions


def _groups(sizes: Sequence[int | None], wanted: float) -> Iterator[tuple[int, int]]:
    """A data set's shards have no known sizes, so each is a task, unless they are too many."""
    most_unknown = math.ceil(len(sizes) / MOST_TASKS_OF_A_DATA_SET)
    first = held = 0
    for stop, size in enumerate(sizes, start=1):
        held += size or 0
        is_full = stop - first >= most_unknown if size is None else held >= wanted
        if is_full or stop == len(sizes):
            yield first, stop
            first, held = stop, 0
