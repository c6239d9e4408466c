"""A dataset is a numbered list of examples, any of which can be read at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lm.data.store.manifest import Store
from lm.data.store.tokens import Tokens
from lm.errors import UserError, some

DatasetRow = Mapping[str, np.ndarray]  # its fields, by name


class Dataset(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes whenever the content does."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> DatasetRow:
        """Several threads may call it at once, after one has asked for the length."""


@dataclass(frozen=True)
class Windows:
    """A stream of tokens, cut every `length`. Each has one more: the target of its last token."""

    tokens: Tokens
    length: int
    fingerprint: str
    keep_remainder: bool = False  # as a last, shorter window

    def __len__(self) -> int:
        whole, remainder = divmod(len(self.tokens) - 1, self.length)
        return whole + 1 if self.keep_remainder and remainder else whole

    def __getitem__(self, index: int) -> DatasetRow:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return {"tokens": self.tokens.read(index * self.length, (index + 1) * self.length + 1)}


def windows_of(store: Store, length: int) -> tuple[Dataset, Dataset]:
    """For training, and for validation, which scores every token but its first."""
    if len(store.train) <= length:
        raise UserError(
            f"The training split has {some(len(store.train), 'token')}, and sequences of {length} "
            f"need at least {length + 1:,}. Add text, or shorten model.context."
        )
    if len(store.validation) < 2:
        raise UserError(
            f"The validation split has {some(len(store.validation), 'token')}, and needs at least "
            "2. Add text, or name a validation set with --val."
        )
    validation = Windows(store.validation, length, store.validation_identity, keep_remainder=True)
    return Windows(store.train, length, store.fingerprint), validation
