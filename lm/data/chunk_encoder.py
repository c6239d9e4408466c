"""Turning the chunks of documents into ids, in threads."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import UInt32

from lm.tokenizer.base import Tokenizer, UnknownCharacters

THREADS = min(32, os.cpu_count() or 1)
MAX_COPIES = 4  # of the tokenizer, which takes memory
CHUNK_OVERHEAD = 32  # what a tiny document costs, in characters


class TextChunk(NamedTuple):
    text: str
    before: str  # the end of its document's previous chunk
    digest: bytes | None  # set on a document's first chunk
    place: str


class EncodedChunk(NamedTuple):
    ids: UInt32[np.ndarray, " tokens"]
    size: int  # in bytes
    lost: int  # the bytes that have no token


class ChunkEncoder:
    def __init__(self, tokenizer: Tokenizer, threads: int):
        self._tokenizer = tokenizer
        others = [tokenizer.for_thread() for _ in range(min(threads, MAX_COPIES) - 1)]
        self._copies = cycle([tokenizer, *others])
        self._thread = threading.local()
        self._pool = ThreadPoolExecutor(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def submit(self, chunks: list[TextChunk]) -> Future[list[EncodedChunk]]:
        return self._pool.submit(self.encode, chunks)

    def encode(self, chunks: list[TextChunk]) -> list[EncodedChunk]:
        """End-of-text goes before each document, so a model also learns how documents begin."""
        separator = np.array([self._tokenizer.end_of_text, *self._tokenizer.prefix], np.uint32)
        if not hasattr(self._thread, "tokenizer"):
            self._thread.tokenizer = next(self._copies)
        tokenizer: Tokenizer = self._thread.tokenizer
        try:
            encoded = tokenizer.encode_chunks([c.text for c in chunks], [c.before for c in chunks])
        except UnknownCharacters:
            encoded = [self._encode_naming(chunk) for chunk in chunks]
        return [
            EncodedChunk(
                np.concatenate([separator, ids]) if chunk.digest else ids,
                len(chunk.text.encode()),
                tokenizer.lost_bytes(chunk.text, ids),
            )
            for chunk, ids in zip(chunks, encoded, strict=True)
        ]

    def _encode_naming(self, chunk: TextChunk) -> UInt32[np.ndarray, " _"]:
        try:
            return self._tokenizer.encode_chunks([chunk.text], [chunk.before])[0]
        except UnknownCharacters as error:
            raise UnknownCharacters(f"{chunk.place}: {error}") from None
