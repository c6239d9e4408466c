"""Every setting of a run, and how values from TOML or the command line are checked."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo

from lm.config.addresses import redact
from lm.config.base import (
    BelowOne,
    Fraction,
    PluggableSection,
    Precision,
    Section,
    Size,
    Words,
    by_commas,
)
from lm.config.data import DataConfig
from lm.config.model import ModelConfig
from lm.config.rules import (
    NAMES_FILES,
    Adjustable,
    Fixed,
    Inherited,
    OfEpochs,
    Paths,
    PerLaunch,
    Remembered,
    Rule,
)
from lm.errors import UserError, explain, suggest

DEFAULT_OBJECTIVE = "causal"
TokenIds = Annotated[tuple[NonNegativeInt, ...], pydantic.BeforeValidator(by_commas)]
Matrix = Literal["query", "key", "value", "output", "gate", "up", "down"]


class TrainConfig(PluggableSection):
    objective: Inherited[str] = DEFAULT_OBJECTIVE
    steps: Adjustable[Annotated[int, Field(gt=0, lt=2**63)]] = 1000
    epochs: OfEpochs[Annotated[float, Field(gt=0, le=1e6)] | None] = None
    min_steps: Adjustable[NonNegativeInt] = 0
    batch_size: Fixed[Size] = 16
    sequence_length: Fixed[Annotated[int, Field(ge=2)] | None] = None
    isolate_documents: Fixed[bool] = False
    predicted_share: Fixed[Annotated[float, Field(gt=0, lt=1)]] = 0.15
    row_examples: Fixed[Size | None] = None
    row_length: Fixed[Size | None] = None
    init: Inherited[Paths[str | None]] = None
    seed: Fixed[Annotated[int, Field(ge=0, lt=2**31)]] = 0
    precision: Adjustable[Precision] = "auto"
    deterministic: Adjustable[bool] = False
    microbatches: PerLaunch[PositiveInt | None] = None
    memory_gb: PerLaunch[PositiveFloat | None] = None
    remat: PerLaunch[bool | None] = None
    scan: PerLaunch[bool | None] = None
    attention: PerLaunch[Literal["auto", "plain", "cudnn", "splash"]] = "auto"
    loss_chunks: PerLaunch[PositiveInt | None] = None
    z_loss: Fixed[NonNegativeFloat] = 0.0
    label_smoothing: Fixed[BelowOne] = 0.0
    patience: Adjustable[NonNegativeInt] = 0
    new_text: PerLaunch[bool] = False
    eval_every: Adjustable[NonNegativeInt] = 250
    eval_tokens: Adjustable[PositiveInt] = 32_768
    final_eval_tokens: Adjustable[PositiveInt] = 2_097_152
    sample_prompt: Adjustable[str] = ""


class OptimizerConfig(PluggableSection):
    name: Inherited[str] = "adamw"
    learning_rate: Fixed[PositiveFloat] = 6e-4
    embedding_multiplier: Fixed[PositiveFloat] = 1.0
    vector_multiplier: Fixed[PositiveFloat] = 1.0
    lora_multiplier: Fixed[PositiveFloat] = 10.0
    fast_tokens: Fixed[
        TokenIds
    ] = ()  # whose embeddings have LoRA's rate, where all weights are tuned
    beta1: Fixed[BelowOne] = 0.9
    beta2: Fixed[BelowOne] = 0.95
    epsilon: Fixed[PositiveFloat] = 1e-8
    muon_learning_rate: Fixed[PositiveFloat] = 0.02
    muon_momentum: Fixed[BelowOne] = 0.9
    muon_steps: Fixed[Annotated[int, Field(ge=1, le=5)]] = 5
    weight_decay: Fixed[NonNegativeFloat] = 0.1
    clip_norm: Fixed[NonNegativeFloat] = 1.0
    schedule: Fixed[Literal["cosine", "wsd", "inverse_sqrt"]] = "cosine"
    warmup_steps: Fixed[NonNegativeInt] = 0
    decay_fraction: Fixed[Fraction] = 0.6
    decay_steps: Fixed[PositiveInt | None] = None
    final_fraction: Fixed[Fraction] = 0.0

    @pydantic.model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.decay_steps and self.schedule != "wsd":
            raise ValueError("optimizer.decay_steps needs optimizer.schedule=wsd")
        if self.schedule == "inverse_sqrt" and not self.warmup_steps:
            raise ValueError("optimizer.schedule=inverse_sqrt needs optimizer.warmup_steps")
        return self


class LoraConfig(Section):
    rank: Inherited[Annotated[int, Field(ge=0, le=4096)]] = 0
    alpha: Inherited[PositiveFloat] = 16.0
    targets: Inherited[Annotated[tuple[Matrix, ...], pydantic.BeforeValidator(by_commas)]] = (
        get_args(Matrix)
    )
    # The ids whose embeddings are trained too. By default, the added tokens in the corpus.
    tokens: Inherited[TokenIds] = ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class CheckpointConfig(Section):
    every: Adjustable[PositiveInt] = 250
    minutes: Adjustable[NonNegativeFloat] = 15
    keep: Remembered[PositiveInt | Literal["all"]] = 2
    keep_best: Remembered[bool] = True


class ParallelConfig(Section):
    mode: PerLaunch[Literal["pmap", "mesh"]] = "pmap"
    shard_optimizer: PerLaunch[bool] = False
    fsdp: PerLaunch[PositiveInt | None] = None
    tensor: PerLaunch[PositiveInt] = 1
    heartbeat_seconds: PerLaunch[Annotated[int, Field(ge=5)]] = 60

    @pydantic.model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "pmap" and max(self.fsdp or 1, self.tensor) > 1:
            raise ValueError("parallel.fsdp and parallel.tensor need parallel.mode=mesh")
        return self


class LogConfig(Section):
    tensorboard: PerLaunch[bool] = False
    wandb: PerLaunch[str | None] = None
    profile: PerLaunch[bool] = False
    sample_every: PerLaunch[NonNegativeInt] = 0
    tasks: PerLaunch[Paths[Words]] = ()
    tasks_every: PerLaunch[PositiveInt] = 1000
    tasks_limit: PerLaunch[PositiveInt | None] = 200
    data_dir: PerLaunch[Paths[str | None]] = None


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = Field(default=DataConfig(), validate_default=True)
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

    @pydantic.field_validator("data", mode="before")
    @classmethod
    def _read_for_the_model(cls, data: Any, known: pydantic.ValidationInfo) -> dict[str, Any]:
        model = known.data.get("model") or ModelConfig()
        return dict(data) | {"for_encoder": model.encoder_layers > 0, "known_labels": model.labels}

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
    [rule] = [each for each in field_of(name).metadata if isinstance(each, Rule)]
    return rule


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
