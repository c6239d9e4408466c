"""Appending token ids to numbered files."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Int

from lm.data.store.tokens import Span, Tokens
from lm.errors import UserError
from lm.files import check_lock, open_guarded, sync_open_file

SHARD_TOKENS = 1 << 28


def id_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class ShardWriter:
    """Continues after the first `count` ids, and discards any that were written beyond them."""

    def __init__(
        self, folder: Path, prefix: str, vocab_size: int, count: int, kind: str = "tokens"
    ):
        self.count = count
        self._folder = folder
        self._prefix = prefix
        self._vocab_size = vocab_size
        self._kind = kind
        self._dtype = id_type(vocab_size) if kind == "tokens" else np.dtype("u1")
        self._file: BinaryIO | None = None
        self._has_discarded = False

    def is_intact(self) -> bool:
        """Whether the files still hold the ids that were counted."""
        return all(
            span.path.exists() and span.path.stat().st_size >= span.count * self._dtype.itemsize
            for span in self._spans()
        )

    def write(self, ids: Int[np.ndarray, " tokens"]) -> None:
        while len(ids):
            shard, used = divmod(self.count, SHARD_TOKENS)
            if self._file is None or used == 0:
                self.close()
                self._check_sizes()
                self._file = open_guarded(self._path(shard), "a+", 1 << 20)
                if used == 0:
                    self._file.truncate(0)
            now, ids = ids[: SHARD_TOKENS - used], ids[SHARD_TOKENS - used :]
            self._file.write(now.astype(self._dtype).data)
            self.count += len(now)

    def close(self) -> None:
        """Puts all that was written safely on disk. Writing may go on afterwards."""
        if self._file is not None:
            with self._file as file:
                self._file = None
                file.flush()
                sync_open_file(file.fileno())
            self._check_sizes()

    def tokens(self) -> Tokens:
        self.close()
        self._check_sizes()
        return Tokens(self._spans(), self._vocab_size)

    def _check_sizes(self) -> None:
        """Any other size than was counted means that a second writer has been at the file."""
        check_lock(self._folder)
        spans = self._spans()
        if spans and not self._has_discarded and self.is_intact():
            os.truncate(spans[-1].path, spans[-1].count * self._dtype.itemsize)
        self._has_discarded = True
        for span in spans:
            size = span.path.stat().st_size if span.path.exists() else 0
            if size != (counted := span.count * self._dtype.itemsize):
                span.path.unlink(missing_ok=True)  # so that no resume builds on it
                raise UserError(
                    f"{span.path} has {size:,} bytes, but {counted:,} were written to it. Is "
                    "another command writing there? Once none is, run this one again."
                )

    def _spans(self) -> list[Span]:
        return [
            Span(self._path(shard), self._dtype.str, 0, min(SHARD_TOKENS, self.count - start))
            for shard, start in enumerate(range(0, self.count, SHARD_TOKENS))
        ]

    def _path(self, shard: int) -> Path:
        return self._folder / f"{self._prefix}-{shard:05d}.{self._kind}"
