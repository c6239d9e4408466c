"""The engine: takes requests, batches them, and spreads the batches over the local devices."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from queue import SimpleQueue
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike

from lm.config import ModelConfig
from lm.devices import Device
from lm.errors import UserError
from lm.files import digest
from lm.inference import decoding, products, scoring
from lm.inference.packing import Row
from lm.inference.replica import Replica
from lm.inference.requests import Generation, GenerationRequest, Score, ScoreRequest
from lm.model.decoder import Decoder
from lm.tokenizer.core import Tokenizer

Batch = TypeVar("Batch")
Answer = TypeVar("Answer")

BATCH_SIZE = 64
# Generation batches are larger, since each step reads all the weights for few tokens.
GENERATION_TOKENS = 8192
SCORING_TOKENS = {"cpu": 1024}


def fingerprints(
    config: ModelConfig, parameters: Mapping[str, ArrayLike], tokenizer: Tokenizer
) -> dict[str, str]:
    """For each precision, a hash of all that decides a model's answers."""
    weights = hashlib.sha256()
    for _, array in sorted(parameters.items()):
        weights.update(np.ascontiguousarray(array).data)
    layout = config.model_dump(exclude_defaults=True)
    return {
        precision: digest([weights.hexdigest(), layout, precision, tokenizer.fingerprint])
        for precision in ("float32", "bfloat16")
    }


class Engine:
    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, devices: Sequence[Device]):
        if products.gains(decoder.dtype, devices[0].platform):
            decoder = products.with_weights_first(decoder)
        self.decoder: Decoder = jax.device_put(decoder, devices[0], may_alias=False)
        self.tokenizer = tokenizer
        self.config, self.context = decoder.config, decoder.config.context
        self.devices = devices
        self._replicas: dict[Device, Replica] = {}

    @cached_property
    def fingerprint(self) -> str:
        parameters = products.stored_parameters(self.decoder)
        hashes = fingerprints(self.config, parameters, self.tokenizer)
        return hashes[str(self.decoder.dtype)]

    def generate(
        self, requests: Sequence[GenerationRequest], batch_size: int = BATCH_SIZE
    ) -> Iterator[tuple[int, Generation]]:
        """Yields each request's index and answer, in the order in which they finish."""
        waiting = [self._draft(index, request) for index, request in enumerate(requests)]

        def finish(replica: Replica, rows: list[Row[decoding.Draft]]) -> Iterator[decoding.Draft]:
            return (draft for draft in decoding.decode(replica, rows) if draft.finish_reason)

        while waiting:  # Those that fill the context go round again, with its last half.
            batches = decoding.plan(waiting, batch_size, self._fitting(GENERATION_TOKENS))
            for draft in self._spread(finish, batches):
                yield draft.index, draft.result()
            waiting = [draft for draft in waiting if not draft.finish_reason]

    def stream(self, request: GenerationRequest) -> Iterator[str]:
        """Yields the text of one answer as it becomes certain."""
        draft = self._draft(0, request)
        while not draft.finish_reason:
            [rows] = decoding.plan([draft], 1, GENERATION_TOKENS)
            for _ in decoding.decode(self._replica(self.devices[0]), rows):
                if draft.pieces[-1]:
                    yield draft.pieces[-1]

    def score(
        self, requests: Sequence[ScoreRequest], batch_size: int = BATCH_SIZE
    ) -> Iterator[tuple[int, Score]]:
        """Yields each request's index and score, in the order in which they finish."""
        windows: list[scoring.Window] = []
        for index, request in enumerate(requests):
            self._check(request.tokens)
            windows += scoring.windows(index, request, self.context)
            if not request.scored:
                yield index, scoring.combine([])
        expected = Counter(window.index for window in windows)
        arrived = defaultdict(list)
        most_tokens = SCORING_TOKENS.get(self.devices[0].platform, GENERATION_TOKENS)
        batches = scoring.plan(windows, batch_size, self._fitting(most_tokens))
        for window, part in self._spread(scoring.score, batches):
            arrived[window.index].append((window, part))
            if len(arrived[window.index]) == expected[window.index]:
                yield window.index, scoring.combine(arrived.pop(window.index))

    def _fitting(self, tokens: int) -> int:
        """Additive attention holds a vector for each pair of tokens, so its batches are smaller."""
        config = self.config
        return tokens // config.head_width if config.similarity == "additive" else tokens

    def _draft(self, index: int, request: GenerationRequest) -> decoding.Draft:
        self._check(request.prompt)
        return decoding.Draft(index, request, self.tokenizer, self.context)

    def _check(self, ids: Sequence[int]) -> None:
        if not ids or min(ids) < 0 or max(ids) >= self.tokenizer.vocab_size:
            raise UserError(f"A prompt needs token ids from 0 to {self.tokenizer.vocab_size - 1}.")

    def _replica(self, device: Device) -> Replica:
        if device not in self._replicas:
            self._replicas[device] = Replica(self.decoder, self.tokenizer.vocab_size, device)
        return self._replicas[device]

    def _spread(
        self, work: Callable[[Replica, Batch], Iterable[Answer]], batches: Sequence[Batch]
    ) -> Iterator[Answer]:
        """Each device takes the next batch when it is free. Batches differ in shape, so no pmap."""
        devices = self.devices[: len(batches)]
        if len(devices) <= 1:
            for batch in batches:
                yield from work(self._replica(devices[0]), batch)
            return

        idle: SimpleQueue[Replica] = SimpleQueue()
        for device in devices:
            idle.put(self._replica(device))

        def run(batch: Batch) -> list[Answer]:
            replica = idle.get()
            try:
                return list(work(replica, batch))
            finally:
                idle.put(replica)

        pool = ThreadPoolExecutor(len(devices))
        try:
            for future in as_completed([pool.submit(run, batch) for batch in batches]):
                yield from future.result()
        finally:
            pool.shutdown(cancel_futures=True)
