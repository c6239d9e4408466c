"""What all sections of the settings share."""

import re
from typing import Annotated, Literal

import pydantic
from pydantic import Field

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
OneOrMany = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
]
# Far beyond any real model, and small enough that a plan can still be made in seconds.
MAX_SIZE, MAX_LAYERS = 1 << 24, 4096
Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Precision = Literal["auto", "float32", "bfloat16"]


def by_commas(value: object) -> object:
    if type(value) is int:
        return [value]
    return re.findall(r"[^,\s][^,]*", value.strip("[]")) if isinstance(value, str) else value


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )
