"""A run's settings as one `Config`, and how values from TOML or the command line are checked."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from types import NoneType
from typing import Annotated, Any, NamedTuple, Self, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from lm.config.addresses import redact
from lm.config.base import (
    PluggableSection,
    Section,
)
from lm.config.data import DataConfig
from lm.config.dial import DialConfig
from lm.config.model import ModelConfig
from lm.config.rules import (
    NAMES_FILES,
    Rule,
)
from lm.config.running import CheckpointConfig, LogConfig, ParallelConfig
from lm.config.training import LoraConfig, OptimizerConfig, TrainConfig
from lm.errors import UserError, explain, suggest


class Config(Section):
    dial: DialConfig = DialConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    log: LogConfig = LogConfig()

    @property
    def longest_input(self) -> int:
        return min(self.train.sequence_length or self.model.context, self.model.context)

    @property
    def sequence_length(self) -> int:
        """Of a batch's rows. A classifier's hold several texts, and may outgrow the context."""
        return self.train.row_length or self.longest_input

    @property
    def batch_rows(self) -> int:
        """A classifier's `train.batch_size` counts examples, and any other's counts rows."""
        return -(-self.train.batch_size // (self.train.row_examples or 1))

    @property
    def tokens_per_step(self) -> int:
        return self.batch_rows * self.sequence_length

    @property
    def trains_embeddings(self) -> bool:
        return not self.lora.rank or bool(self.lora.tokens)

    @pydantic.model_validator(mode="after")
    def _check_lora(self) -> Self:
        if self.lora.rank and self.train.init is None:
            raise ValueError("lora.rank adapts a pretrained model, so it needs --init")
        if not self.lora.rank and self.lora != LoraConfig():
            raise ValueError("lora.alpha, lora.targets and lora.tokens need lora.rank")
        if self.lora.rank and self.optimizer.fast_tokens:
            raise ValueError("optimizer.fast_tokens is for tuning all weights. Use lora.tokens")
        return self

    @pydantic.model_validator(mode="after")
    def _check_patience(self) -> Self:
        if self.train.patience and not (self.train.eval_every and self.checkpoint.keep_best):
            raise ValueError("train.patience needs train.eval_every and checkpoint.keep_best")
        return self

    def flat(self) -> dict[str, Any]:
        """The settings by their dotted names, such as `model.width`."""
        sections = self.model_dump(mode="json")
        return {f"{name}.{key}": v for name, keys in sections.items() for key, v in keys.items()}

    def plugin_keys(self) -> list[str]:
        return [key for key in self.flat() if _is_of_a_plugin(key)]

    def changed(self, settings: Mapping[str, Any], origin: str = "the overrides") -> "Config":
        """A copy with other values for some dotted names. Text is converted to each key's type."""
        merged = self.flat()
        for name, value in settings.items():
            if name not in merged and not _is_of_a_plugin(name):
                same_key = [known for known in merged if known.endswith(f".{name}")]
                raise UserError(
                    f"Unknown setting {name} in {origin}. {suggest(name, same_key or merged)}"
                )
            merged[name] = _from_text(name, value) if isinstance(value, str) else value
        sections: dict[str, dict[str, Any]] = {}
        for name, value in merged.items():
            section, key = name.split(".", 1)
            sections.setdefault(section, {})[key] = value
        try:
            return Config.model_validate(sections)
        except pydantic.ValidationError as error:
            raise UserError(redact(f"Bad setting in {origin}: {explain(error)}.")) from None


class Request(NamedTuple):
    """Where a run's settings came from."""

    preset: str | None  # that the command named, or that its file builds on
    keys: tuple[str, ...]  # that the user set


def field_of(name: str) -> FieldInfo:
    section, key = name.split(".")
    return _section_type(section).model_fields[key]


def rule_of(name: str) -> Rule:
    """A plug-in's settings are fixed for a run. A branch may change all but a layer's."""
    if _is_of_a_plugin(name):
        return Rule.INHERITED if name.startswith("model.") else Rule.FIXED
    rules = [each for each in field_of(name).metadata if isinstance(each, Rule)]
    if len(rules) != 1:
        raise ValueError(f"{name} must declare one rule for resuming, as in Fixed[int].")
    return rules[0]


def typed_value(name: str, value: object) -> Any:
    """A setting's value, checked by itself. An unknown name is left for `Config.changed`."""
    if name not in _flat_defaults():
        return value
    field = field_of(name)
    kind: Any = Annotated[field.annotation, field]
    adapter = pydantic.TypeAdapter(kind)
    try:
        return adapter.validate_python(_from_text(name, value) if isinstance(value, str) else value)
    except pydantic.ValidationError:
        return Config().changed({name: value}).flat()[name]  # which says what is wrong


def holds_a_list(name: str) -> bool:
    if name not in _flat_defaults():
        return False
    field = field_of(name).annotation
    return any(get_origin(kind) is tuple for kind in (field, *get_args(field)))


def names_files(name: str) -> bool:
    return name in _flat_defaults() and NAMES_FILES in field_of(name).metadata


@cache
def _flat_defaults() -> dict[str, Any]:
    return Config().flat()


def _section_type(section: str) -> type[Section]:
    return type(Config.model_fields[section].default)


def _is_of_a_plugin(name: str) -> bool:
    """Such a name has three parts, as in `train.dpo.beta`, so it can never be one of ours."""
    section, *rest = name.split(".")
    is_known = len(rest) == 2 and section in Config.model_fields
    return is_known and issubclass(_section_type(section), PluggableSection)


def _from_text(name: str, text: str) -> object:
    """Reads 10B, 1.5M, 20k and 1e9 as counts, and `none` or `auto` as unset, where a key allows."""
    if _is_of_a_plugin(name):  # Its plug-in knows the type.
        return text
    field = field_of(name).annotation
    kinds = {(get_args(kind) or [kind])[0] for kind in get_args(field) or [field]}
    if NoneType in kinds and str not in kinds and text.lower() in ("none", "auto"):
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?)([kmbt]?)", text.lower())
    if match and int in kinds:
        number = Decimal(match[1]) * 1000 ** " kmbt".index(match[2] or " ")
        if number == int(number):
            return int(number)
    return text
