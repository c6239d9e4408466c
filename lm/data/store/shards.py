"""Appending token ids to numbered files."""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from jaxtyping import Int

from lm.data.store.tokens import Span, Tokens

SHARD_TOKENS = 1 << 28


class ShardWriter:
    """Continues after the first `count` ids, and discards any that were written beyond them."""

    def __init__(
        self, folder: Path, prefix: str, vocab_size: int, count: int, kind: str = "tokens"
    ):
        self.count = count
        self._folder, self._prefix, self._vocab_size, self._kind = folder, prefix, vocab_size, kind
        width = "<u2" if vocab_size <= 1 << 16 else "<u4"
        self._dtype = np.dtype(width if kind == "tokens" else "u1")
        self._file: BinaryIO | None = None

    def is_intact(self) -> bool:
        """Whether the files still hold the ids that were counted."""
        return all(
            span.path.exists() and span.path.stat().st_size >= span.count * self._dtype.itemsize
            for span in self.tokens().spans
        )

    def write(self, ids: Int[np.ndarray, " tokens"]) -> None:
        while len(ids):
            shard, used = divmod(self.count, SHARD_TOKENS)
            if self._file is None or used == 0:
                self.close()
                self._file = self._path(shard).open("ab", buffering=1 << 20)
                self._file.truncate(used * self._dtype.itemsize)
            now, ids = ids[: SHARD_TOKENS - used], ids[SHARD_TOKENS - used :]
            self._file.write(now.astype(self._dtype).data)
            self.count += len(now)

    def close(self) -> None:
        """Puts all that was written safely on disk. Writing may go on afterwards."""
        if self._file is not None:
            with self._file as file:
                self._file = None
                file.flush()
                os.fsync(file.fileno())

    def tokens(self) -> Tokens:
        spans = [
            Span(self._path(shard), self._dtype.str, 0, min(SHARD_TOKENS, self.count - start))
            for shard, start in enumerate(range(0, self.count, SHARD_TOKENS))
        ]
        return Tokens(spans, self._vocab_size)

    def _path(self, shard: int) -> Path:
        return self._folder / f"{self._prefix}-{shard:05d}.{self._kind}"
