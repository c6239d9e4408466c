"""A benchmark's `data_fingerprint`: a hash of its examples that no rename in the code changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from lm.files import digest

C = TypeVar("C", bound=type)
_FORMS: dict[type, str] = {}


def hashed_as(form: str) -> Callable[[C], C]:
    """Fixes the text that stands for a built-in example, with `{}` for each field, in order.

    Stored results hold hashes of these texts, so a form must stay when its class is renamed.
    """

    def register(example_type: C) -> C:
        _FORMS[example_type] = form
        return example_type

    return register


def data_fingerprint(examples: Sequence[Any], shots: Sequence[Any]) -> str:
    return digest(f"({_spelled(list(examples))}, {_spelled(tuple(shots))})")[:16]


def _spelled(value: Any) -> str:
    """As Python writes values, but with no class's name, and no object's address."""
    if type(value) in _FORMS:
        return _FORMS[type(value)].format(*map(_spelled, _field_values(value)))
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelled, value)) + "]"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(_spelled, value)) + (",)" if len(value) == 1 else ")")
    if isinstance(value, Mapping):
        return _spelled(list(value.items()))
    if isinstance(value, set | frozenset):
        return _spelled(sorted(map(_spelled, value)))
    if isinstance(value, np.ndarray):
        return _spelled(value.tolist())
    if is_dataclass(value):
        return _spelled(_field_values(value))
    if repr(value) == object.__repr__(value):
        return _spelled(tuple(vars(value).values()))
    return repr(value)


def _field_values(example: Any) -> tuple[Any, ...]:
    if isinstance(example, tuple):
        return tuple(example)
    return tuple(getattr(example, field.name) for field in fields(example))
