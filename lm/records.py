"""Reading the JSON that lm has stored. Whatever is wrong, the error names the file and the key."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from lm.errors import UserError, explain
from lm.files import read_json
from lm.upgrades import Json

T = TypeVar("T")


class NewerFormat(UserError):
    """A file from a later release. It is not damaged, so it must not be replaced or passed over."""


class Record(pydantic.BaseModel):
    """Keys that it does not know are ignored."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


def read_record(
    path: Path, kind: type[T], newest: int, upgrade: Callable[[Json], Json] = dict
) -> T:
    """`kind` is a `Record` or a `TypedDict` of format `newest`, which `upgrade` gives."""
    return validated(upgrade(check_version(read_json(path), newest, path)), kind, path)


def check_version(value: object, newest: int, path: Path) -> Json:
    if not isinstance(value, dict) or (version := value.get("format_version")) is None:
        raise UserError(f"{path} has no format_version, so lm did not write it.")
    if not isinstance(version, int):
        raise UserError(f"{path} is damaged: format_version is {version!r:.60}, not an integer.")
    if version < 1:
        raise UserError(f"{path} is damaged: format_version is {version}, and the first was 1.")
    if version > newest:
        raise NewerFormat(
            f"{path} has format {version}, and this release of lm reads up to {newest}. Upgrade lm "
            "to open it."
        )
    return value


def validated(value: object, kind: type[T], place: Path | str) -> T:
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type,no-any-return]
    except pydantic.ValidationError as error:
        raise UserError(f"{place} is damaged: {explain(error)}.") from None


def read_line(line: bytes, kind: type[T], path: Path, number: int) -> T:
    place = f"Line {number} of {path}"
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        raise UserError(f"{place} is not valid JSON.") from None
    return validated(value, kind, place)


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank."""
    with path.open("rb") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)
