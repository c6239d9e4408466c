"""Continuous batching (Yu et al. 2022): a waiting request takes each free row.

Prefill runs all of a prompt but its last token. From there on, every row is alike: a step takes
its newest token and draws the next.
"""

import itertools
from collections import deque

import numpy as np

from lm.inference import beams, decoding, programs, scoring
from lm.inference.beams import BeamSearch
from lm.inference.decoding import Draw
from lm.inference.pool import Pool
from lm.inference.requests import Progress, TooLong
from lm.inference.tables import Slots

# A prefill reads all the weights however little it has to do, so where no one is waiting for a
# first token, it waits for this share of rows.
FREE_ROWS_FOR_PREFILL = 1 / 4

Decodable = Draw | BeamSearch


class Scheduler:
    """Runs requests in the order in which they come. One thread at a time may use it.

    If it `streams`, each step is one token. If not, a step takes several before it visits the host.
    """

    def __init__(self, pool: Pool, streams: bool = False):
        self.plan = pool.plan
        self._pool = pool
        self._streams = streams
        self._waiting: deque[Decodable] = deque()
        self._running: dict[Decodable, tuple[Slots, int]] = {}  # with their slots and rows

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def check_fits(self, job: Decodable) -> None:
        """Refuses a job that would wait for ever. Any thread may call this."""
        needed = job.demand().slots
        if needed > self.plan.slots:
            raise TooLong(
                f"The prompt and its answer may take {needed:,} tokens, and the KV cache holds "
                f"{self.plan.slots:,}. Ask for fewer, or raise the server's --cache-tokens."
            )

    def submit(self, job: Decodable) -> None:
        self.check_fits(job)
        self._waiting.append(job)

    def cancel(self, job: Decodable) -> None:
        """Frees its place. One that has already ended is left as it is."""
        if job in self._running:
            self._release(job)
        elif job in self._waiting:
            self._waiting.remove(job)

    def reset(self) -> None:
        """Drops every job and the cache, which a step that fails leaves unusable."""
        self._waiting.clear()
        self._running.clear()
        self._pool.layers.clear()

    def step(self) -> dict[Decodable, Progress]:
        """Starts as many waiting jobs as fit, and then advances all that are running."""
        if not self._pool.layers:  # Made here, since there may still be no memory for it.
            self._pool = Pool(self._pool.replica, self.plan)
        self._prefill(self._admit())
        if draws := [job for job in self._running if isinstance(job, Draw)]:
            decoding.step(self._pool, draws, self._streams)
        if searches := [job for job in self._running if isinstance(job, BeamSearch)]:
            beams.step(self._pool, searches)

        made = {job: job.progress() for job in self._running}
        for job, progress in made.items():
            if not job.is_running():
                self._release(job)
                if not progress.is_last:  # It has only filled its slots, and starts again.
                    self._waiting.appendleft(job)
        return made

    def _admit(self) -> list[Decodable]:
        free_rows = self.plan.rows - sum(rows for _, rows in self._running.values())
        if not self._streams and free_rows < FREE_ROWS_FOR_PREFILL * self.plan.rows:
            return []
        admitted = []
        while self._waiting and (demand := self._waiting[0].demand()).rows <= free_rows:
            slots = self._pool.place(demand.prompt[:-1], demand.slots, demand.source)
            if slots is None:
                break
            job = self._waiting.popleft()
            job.start(slots)
            self._running[job] = slots, demand.rows
            free_rows -= demand.rows
            admitted.append(job)
        return admitted

    def _prefill(self, admitted: list[Decodable]) -> None:
        asking = [job for job in admitted if isinstance(job, Draw) and job.unranked_prompt]
        if not asking:
            for _ in self._pool.prefill(programs.prefill):
                pass  # Only the cache is wanted.
            return
        places = np.concatenate([job.state.slots[: len(job.unranked_prompt)] for job in asking])
        targets = [token for job in asking for token in job.unranked_prompt]
        ranked = iter(scoring.rank(self._pool, places, targets))
        for job in asking:
            job.take_ranked_prompt(list(itertools.islice(ranked, len(job.unranked_prompt))))

    def _release(self, job: Decodable) -> None:
        slots, _ = self._running.pop(job)
        self._pool.release(slots)
