"""What all sections of the settings share."""

import re
from typing import Annotated, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from lm.errors import UserError, explain, suggest

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
OneOrMany = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
]
# Far beyond any real model, and small enough that a plan can still be made in seconds.
MAX_SIZE, MAX_LAYERS = 1 << 24, 4096
Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Precision = Literal["auto", "float32", "bfloat16"]
SamplingPrecision = Literal[Precision, "int8"]


def by_commas(value: object) -> object:
    if type(value) is int:
        return [value]
    return re.findall(r"[^,\s][^,]*", value.strip("[]")) if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], pydantic.BeforeValidator(by_commas)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )


Declared = TypeVar("Declared", bound=Section)


class PluggableSection(Section):
    """It also holds the settings of plug-ins, each under a key such as `dpo.beta`.

    They are kept as plain values, so a run's settings can be read without its plug-ins.
    """

    model_config = pydantic.ConfigDict(extra="allow")

    @pydantic.model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in self.model_extra or {}:
            if "." not in key:
                raise ValueError(f"there is no setting {key}")
        return self

    def settings_of(self, plugin: str, declared: type[Declared]) -> Declared:
        """Those of one of a plug-in's parts, by the part's name, with its defaults for the rest."""
        section = type(self).__name__.removesuffix("Config").lower()
        given = {}
        for name, value in (self.model_extra or {}).items():
            owner, _, key = name.partition(".")
            if owner != plugin:
                continue
            if key not in declared.model_fields:
                hint = suggest(key, declared.model_fields)
                raise UserError(f"Unknown setting {section}.{name}. {hint}")
            given[key] = value
        try:
            return declared.model_validate(given)
        except pydantic.ValidationError as error:
            raise UserError(f"Bad setting of {section}.{plugin}: {explain(error)}.") from None
