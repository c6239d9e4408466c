"""One request on its way: its choices go to a worker, and their progress comes back to the loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress

from starlette.concurrency import run_in_threadpool

from lm.inference.requests import Progress
from lm.inference.scheduler import Decodable
from lm.serving.choices import Delta, ReplyChoice
from lm.serving.errors import ApiError
from lm.serving.replies import ReplyFormat
from lm.serving.worker import DecodingWorker
from lm.upgrades import Json


class Order:
    def __init__(
        self,
        worker: DecodingWorker,
        choices: Sequence[ReplyChoice],
        reply: ReplyFormat,
        prompt_tokens: int,
    ):
        self._worker = worker
        self._choices = choices
        self._reply = reply
        self._prompt_tokens = prompt_tokens
        self._arrived = asyncio.Queue[tuple[Decodable, Progress | ApiError]]()

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the block ends, the choices then have no place in the batch or the queue."""
        loop = asyncio.get_running_loop()

        def listen(job: Decodable, news: Progress | ApiError) -> None:
            with suppress(RuntimeError):  # A second Ctrl-C may have closed the loop.
                loop.call_soon_threadsafe(self._arrived.put_nowait, (job, news))

        jobs = [choice.job for choice in self._choices]
        self._worker.submit(jobs, listen)
        try:
            yield
        finally:
            self._worker.cancel(jobs)

    async def whole(self) -> Json:
        parts: list[list[Delta]] = [[] for _ in self._choices]
        async for index, delta in self._deltas():
            parts[index].append(delta)
        joined = list(map(Delta.joined, parts))
        return await run_in_threadpool(self._reply.whole, joined, self._usage())

    async def chunks(self, with_usage: bool) -> AsyncIterator[Json]:
        started = set()
        async for index, delta in self._deltas():
            if delta != Delta():
                yield self._reply.chunk(index, delta, is_first=index not in started)
                started.add(index)
        if with_usage:
            yield self._reply.usage_chunk(self._usage())

    async def _deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        unfinished: dict[Decodable, int] = {each.job: n for n, each in enumerate(self._choices)}
        while unfinished:
            job, news = await self._arrived.get()
            if isinstance(news, ApiError):
                raise news
            if news.error:
                raise news.error
            index = unfinished.pop(job) if news.is_last else unfinished[job]
            yield index, self._choices[index].advance(news)

    def _usage(self) -> Json:
        drawn = sum(choice.drawn for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": drawn,
            "total_tokens": self._prompt_tokens + drawn,
        }
