"""The engine: sizes a cache for its requests, and spreads them over the local devices."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike

from lm.config.model import ModelConfig
from lm.errors import UserError, tell
from lm.files import digest
from lm.inference import capacity, matmuls, narrowing, scoring, threads
from lm.inference.beams import BeamSearch
from lm.inference.capacity import Capacity
from lm.inference.decoding import Draw, Ranking
from lm.inference.json_schemas import SchemaCompiler
from lm.inference.pool import KeptCache, Pool
from lm.inference.replica import PAGE_SIZE, Replica
from lm.inference.requests import (
    Generation,
    GenerationRequest,
    Progress,
    Score,
    ScoreRequest,
    split_source,
)
from lm.inference.scheduler import Decodable, Scheduler
from lm.model.decoder import Decoder
from lm.model.parameters import FLOAT32, assemble, parameters_of, plugin_code
from lm.runtime.allocator import reserve_huge_pages
from lm.runtime.devices import Device
from lm.runtime.free_memory import free_memory_bytes
from lm.tokenizer.base import Tokenizer

Item = TypeVar("Item")
T = TypeVar("T")

BATCHES_A_SHARE = 4  # With several devices, each takes this many batches' requests at a time.
RESERVED_STEPS = 1024  # A lone sequence's cache grows by this much, since it may end early.


def fingerprints(
    config: ModelConfig, parameters: Mapping[str, ArrayLike], tokenizer: Tokenizer
) -> dict[str, str]:
    """For each precision, a hash of all that decides a model's answers."""
    weights = hashlib.sha256()
    for _, array in sorted(parameters.items()):
        weights.update(np.ascontiguousarray(array).data)
    layout = config.model_dump(exclude_defaults=True)
    if code := plugin_code(config):
        layout["plugin_code"] = code
    if len(tokenizer.end_ids) > 1:
        layout["end_ids"] = sorted(tokenizer.end_ids)
    return {
        precision: digest([weights.hexdigest(), layout, precision, tokenizer.fingerprint])
        for precision in ("float32", "bfloat16")
    }


class Engine:
    """`decoder` has float32 parameters. The devices get them in its `dtype`, or else in `int8`."""

    def __init__(
        self, decoder: Decoder, tokenizer: Tokenizer, devices: Sequence[Device], int8: bool = False
    ):
        self.is_int8 = int8
        # bfloat16 leaves the exact weights where they are, on the host, in case a score is wanted.
        # Their decoder is made now, since a notebook may define a plug-in's layer again by then.
        self._unrounded: Decoder | None = None
        if not int8 and decoder.dtype != FLOAT32:
            self._unrounded = assemble(decoder.config, parameters_of(decoder))
        if int8 or decoder.dtype != FLOAT32:
            decoder = narrowing.narrowed(decoder, int8)
        elif matmuls.is_faster(decoder.dtype, devices[0].platform):
            decoder = matmuls.with_weights_first(decoder)
        if int8:
            tell(narrowing.int8_cautions(decoder, devices[0].platform))
        self._weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(decoder))
        if devices[0].platform == "cpu":
            reserve_huge_pages(self._weight_bytes)
        self.decoder: Decoder = jax.device_put(decoder, devices[0], may_alias=False)
        self.tokenizer = tokenizer
        self.config = decoder.config
        self.context = decoder.config.context
        # A tokenizer may have gained ids, such as one for padding, that have no embedding.
        self.vocab_size = min(tokenizer.vocab_size, decoder.output_table.num_embeddings)
        self.devices = devices
        self._shapes = capacity.shapes_for(devices[0].platform, self.config)
        self.busy_requests = BATCHES_A_SHARE * self._shapes.rows * len(devices)
        self._replicas: dict[Device, Replica] = {}
        self._first_launches = threads.FirstAlone() if len(devices) > 1 else None
        self._last_size = 0  # of the cache. If it will do again, so will the compiled programs.

    @cached_property
    def fingerprint(self) -> str:
        self.check_can_measure()
        parameters = matmuls.stored_parameters(self._unrounded or self.decoder)
        hashes = fingerprints(self.config, parameters, self.tokenizer)
        return hashes[str(self.decoder.dtype)]

    def in_float32(self) -> "Engine":
        """From bfloat16, this puts a second copy of the weights on the devices."""
        self.check_can_measure()
        if self._unrounded is None:
            return self
        return Engine(self._unrounded, self.tokenizer, self.devices)

    def check_can_measure(self) -> None:
        if self.is_int8:
            raise UserError(
                "This model was loaded in int8, which is only for sampling. To score or examine "
                "it, load it again with no precision."
            )

    def generate(
        self,
        requests: Sequence[GenerationRequest],
        batch_size: int | None = None,
        kept: KeptCache | None = None,
    ) -> Iterator[tuple[int, Generation]]:
        """Yields each request's index and answer, in the order in which they finish.

        A lone request can start from a `kept` cache, and leaves its own there.
        """
        indices = {self.job(request): index for index, request in enumerate(requests)}
        draws = [job for job in indices if isinstance(job, Draw)]
        searches = [job for job in indices if isinstance(job, BeamSearch)]
        if len(draws) == 1:
            steps = self._draw_alone(draws[0], kept, streams=False)
        else:
            steps = self._run_together(draws, batch_size)
        for job, progress in itertools.chain(steps, self._run_together(searches, batch_size)):
            if progress.answer:
                yield indices[job], progress.answer

    def stream(self, request: GenerationRequest, kept: KeptCache | None = None) -> Iterator[str]:
        """Yields the text of one answer as it becomes certain. A search's is so only at its end."""
        job = self.job(request)
        if isinstance(job, Draw):
            steps = self._draw_alone(job, kept, streams=True)
        else:
            steps = self._run_together([job], None)
        for _, progress in steps:
            if progress.text:
                yield progress.text

    def job(self, request: GenerationRequest, ranking: Ranking = Ranking.NONE) -> Decodable:
        """Checks a request, and readies it for a scheduler. Any thread may call this."""
        self.check_ids(request.prompt)
        if request.beams > 1:
            return BeamSearch(request, self.tokenizer, self.config)
        schema = request.json_schema
        matcher = None if schema is None else self.schemas.matcher(schema)
        return Draw(request, self.tokenizer, self.config, matcher, ranking)

    def open_scheduler(self, rows: int | None = None, slots: int | None = None) -> Scheduler:
        """For requests that come at any time, on the first device. It takes no beam search."""
        prompt = (0,) * max(1, self.context - 1)
        longest = self.job(GenerationRequest(prompt, self.context)).demand()
        room, _ = self._limits()
        plan = capacity.plan_serving(longest, self._shapes, room, rows, slots)
        return Scheduler(Pool(self._replica(self.devices[0]), plan), streams=True)

    @cached_property
    def schemas(self) -> SchemaCompiler:
        return SchemaCompiler(self.tokenizer, self.vocab_size)

    def score(
        self, requests: Sequence[ScoreRequest], batch_size: int | None = None
    ) -> Iterator[tuple[int, Score]]:
        """Yields each request's index and score, in the order in which they finish."""
        windows: list[scoring.ScoringPass] = []
        for index, request in enumerate(requests):
            self.check_ids(request.tokens)
            given = len(request.tokens) - request.scored
            source, first = split_source(request.tokens[:given], self.tokenizer, self.config)
            for_decoder = replace(request, tokens=(*first, *request.tokens[given:]))
            windows += scoring.windows(index, for_decoder, self.context, source)
            if not request.scored:
                yield index, scoring.combine([])
        if not windows:
            return
        windows.sort(key=lambda window: window.inputs)
        lengths = [window.slots for window in windows]
        plan = capacity.plan_scoring(lengths, batch_size, self._shapes, *self._limits())
        expected = Counter(window.index for window in windows)
        arrived = defaultdict(list)
        for window, part in self._spread(scoring.score, windows, plan):
            arrived[window.index].append((window, part))
            if len(arrived[window.index]) == expected[window.index]:
                yield window.index, scoring.combine(arrived.pop(window.index))

    def _run_together(
        self, jobs: Sequence[Decodable], batch_size: int | None
    ) -> Iterator[tuple[Decodable, Progress]]:
        def work(pool: Pool, some: Sequence[Decodable]) -> Iterator[tuple[Decodable, Progress]]:
            scheduler = Scheduler(pool)
            for job in some:
                scheduler.submit(job)
            while scheduler.has_work:
                yield from _raising(scheduler.step())

        if jobs:
            ordered = sorted(jobs, key=lambda job: list(job.demand().prompt))
            demands = [job.demand() for job in ordered]
            plan = capacity.plan_generation(demands, batch_size, self._shapes, *self._limits())
            yield from self._spread(work, ordered, plan)

    def _draw_alone(
        self, job: Draw, kept: KeptCache | None, streams: bool
    ) -> Iterator[tuple[Decodable, Progress]]:
        state = job.state
        cache = kept.take() if kept else KeptCache()
        while not state.finish_reason:
            state.pauses_at = len(state.tokens) + RESERVED_STEPS
            room, _ = self._limits()
            held = len(cache.layers[0].keys) * PAGE_SIZE if cache.layers else 0
            size = max(held, capacity.cache_size(0, job.demand().slots, room + held, last=0))
            pool = Pool(self._replica(self.devices[0]), Capacity(size, rows=1, shares=False), cache)
            scheduler = Scheduler(pool, streams)
            scheduler.submit(job)
            while job.is_running():
                yield from _raising(scheduler.step())
            cache = KeptCache(state.window[:-1], pool.layers)  # The last token has no keys yet.
        if kept:
            kept.tokens, kept.layers = cache.tokens, cache.layers

    def _limits(self) -> tuple[int, int]:
        """How many tokens' keys and values the free memory holds, and the last cache's size."""
        each = capacity.slot_bytes(self.config, self.decoder.dtype, self.devices[0].platform)
        free = free_memory_bytes(self.devices, self._weight_bytes)
        return free // each, self._last_size

    def check_ids(self, ids: Sequence[int]) -> None:
        if not ids or min(ids) < 0 or max(ids) >= self.tokenizer.vocab_size:
            raise UserError(f"A prompt needs token ids from 0 to {self.vocab_size - 1}.")
        if max(ids) >= self.vocab_size:
            raise UserError(
                f"The text has {self.tokenizer.decode([max(ids)])!r}, which was added to the "
                f"tokenizer as id {max(ids)}, and has no embedding in the model."
            )

    def _replica(self, device: Device) -> Replica:
        if device not in self._replicas:
            self._replicas[device] = Replica(
                self.decoder, self.vocab_size, device, self._first_launches
            )
        return self._replicas[device]

    def _spread(
        self, work: Callable[[Pool, Sequence[Item]], Iterable[T]], items: list[Item], plan: Capacity
    ) -> Iterator[T]:
        """Each device takes the next share when it is free. Their steps differ, so no pmap."""
        self._last_size = plan.slots
        even = capacity.divide_up(len(items), len(self.devices))
        size = min(BATCHES_A_SHARE * plan.rows, max(even, min(plan.rows, capacity.GROUP_ROWS)))
        shares = [items[start : start + size] for start in range(0, len(items), size)]
        replicas = [self._replica(device) for device in self.devices[: len(shares)]]
        if len(replicas) == 1:
            yield from work(Pool(replicas[0], plan), items)
        else:
            yield from threads.spread(
                lambda replica, share: work(Pool(replica, plan), share), replicas, shares
            )


def _raising(step: Mapping[Decodable, Progress]) -> Iterator[tuple[Decodable, Progress]]:
    for job, progress in step.items():
        if progress.error:
            raise progress.error
        yield job, progress
