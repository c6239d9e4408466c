"""Which JSON schemas lm takes. llguidance would enforce some loosely, and crash on others."""

import json
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any
from urllib.parse import unquote

from lm.errors import UserError

MAX_CHARACTERS = 32_768
# llguidance follows references by recursion, and no path can be longer than the count of objects.
MAX_OBJECTS = 1000
MAX_EXPANDED_OBJECTS = 20_000  # It may copy the target of a reference for each use.
LARGEST_NUMBER = 2**53  # It reads each number as a float.

# JSON Schema passes over unknown keys, so a file with none of these would allow any answer.
_KEYWORDS = {"type", "properties", "required", "items", "prefixItems", "enum", "const", "$ref"}
_KEYWORDS |= {"anyOf", "oneOf", "allOf", "additionalProperties", "patternProperties"}


def schema_text(schema: object) -> str:
    """A schema as a request holds it. Its properties keep their order, which the answer follows."""
    if not isinstance(schema, Mapping):
        raise UserError('A JSON schema must be an object, such as {"type": "integer"}.')
    if schema and _KEYWORDS.isdisjoint(schema):
        raise UserError(
            'The JSON schema has no "type" or the like, so it would allow any answer. It may be an '
            "example of the answer, or have the real schema inside it."
        )
    try:
        text = json.dumps(dict(schema), separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A JSON schema may hold only what JSON can: {error}.") from None
    _check_size(len(text), "characters without its spaces", MAX_CHARACTERS)
    plain = json.loads(text)
    _check_size(len(_objects_in(plain)), "objects", MAX_OBJECTS)
    expanded = _expanded_size(plain)
    _check_size(expanded, "objects once each $ref is written out", MAX_EXPANDED_OBJECTS)
    _check_is_exact(plain)
    return text


def _check_size(size: int, unit: str, limit: int) -> None:
    if size > limit:
        raise UserError(f"The JSON schema has {size:,} {unit}, and the limit is {limit:,}.")


def _check_is_exact(schema: dict[str, Any]) -> None:
    for value in _values_in(schema):
        if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
            raise _unenforceable(f"its number {value!s:.40} is beyond 2^53, and would be rounded.")
    for each in _objects_in(schema):
        least = each.get("minProperties")
        if isinstance(least, int | float) and least > 1:
            raise _unenforceable("one key could be repeated to reach a minProperties over 1.")


def _expanded_size(schema: dict[str, Any]) -> int:
    """A reference that leads back to itself is not written out again."""
    sizes: dict[str, int] = {}

    def size_of(reference: str) -> int:
        if reference not in sizes:
            sizes[reference] = 0
            objects = _objects_in(_target(schema, reference))
            size = len(objects)
            for each in objects:
                if isinstance(each.get("$ref"), str):
                    size += size_of(each["$ref"])
            sizes[reference] = size
        return sizes[reference]

    try:
        return size_of("#")
    except RecursionError:
        raise _unenforceable("its chain of $ref is too long.") from None


def _target(schema: dict[str, Any], reference: str) -> object:
    def inside(value: Any, part: str) -> object:
        name = part.replace("~1", "/").replace("~0", "~")
        return value[int(name) if isinstance(value, list) else name]

    root: object = {"#": schema}
    try:
        return reduce(inside, unquote(reference).split("/"), root)
    except (LookupError, TypeError, ValueError):
        raise _unenforceable(
            f'the $ref {reference!r:.100} is not a path inside it, such as "#/$defs/name".'
        ) from None


def _objects_in(value: object) -> list[dict[str, Any]]:
    return [each for each in _values_in(value) if isinstance(each, dict)]


def _values_in(outermost: object) -> Iterator[object]:
    waiting = [outermost]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _unenforceable(reason: str) -> UserError:
    return UserError(f"The JSON schema cannot be enforced: {reason}")
