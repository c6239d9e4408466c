"""Which of a model's settings a format cannot hold.

A format names the settings that it carries, and the values that it requires. Every other setting
must have its default. So a new setting, or a plug-in's, is refused until a format takes it up.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lm.config.model import NOISE, ModelConfig

# These decide how a model's weights start or train, and not what the finished model computes.
TRAINING_ONLY = frozenset({"zero_init", "head_std", "neighbour_init", *NOISE})


class Unmet(NamedTuple):
    setting: str
    value: Any
    needed: Any  # None if the format has no such setting

    def __str__(self) -> str:
        given = f"model.{self.setting}={self.value}"
        if self.needed is None:
            return f"nothing like {given}".lower()
        return f"{self.needed} in place of {given}".lower()


def unmet_settings(
    config: ModelConfig, carried: Collection[str], required: Mapping[str, Any]
) -> list[Unmet]:
    """A required value binds a carried setting too."""
    fields = type(config).model_fields
    defaults = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
    unmet = []
    for key, value in config:  # which gives the settings of plug-ins too
        if key not in required and (key in carried or key in TRAINING_ONLY):
            continue
        needed = required.get(key, defaults.get(key))
        if value != needed:
            unmet.append(Unmet(key, value, needed))
    return unmet


def listed(unmet: Collection[Unmet]) -> str:
    return "; ".join(map(str, unmet))
