"""Every setting of a run, and how values from TOML or the command line are checked."""

import re
from collections.abc import Mapping
from decimal import Decimal
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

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
# The settings that each kind of `model.rope_scaling` reads.
_STRETCH = ("rope_factor", "rope_original_context")
ROPE_SETTINGS: dict[str, tuple[str, ...]] = {
    "none": (),
    "linear": ("rope_factor",),
    "llama3": (*_STRETCH, "rope_low_freq_factor", "rope_high_freq_factor"),
    "yarn": (
        *_STRETCH,
        "rope_beta_slow",
        "rope_beta_fast",
        "rope_truncate",
        "rope_attention_factor",
    ),
}


def _by_commas(value: object) -> object:
    return re.findall(r"[^,\s][^,]*", value.strip("[]")) if isinstance(value, str) else value


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelConfig(Section):
    """The decoder's shape. The defaults are GPT-2 124M."""

    layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)] = 12
    width: Size = 768
    heads: Size = 12
    kv_heads: Size | None = None
    head_size: Size | None = None
    hidden: Size | None = None
    context: Annotated[int, Field(ge=2, le=MAX_SIZE)] = 1024
    vocab_size: Size | None = None
    similarity: Literal["scaled_dot", "dot", "general", "additive", "gaussian"] = "scaled_dot"
    positions: Literal["learned", "rotary", "sinusoidal", "sinusoidal_concat", "none"] = "learned"
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    rope_factor: PositiveFloat = 1.0
    rope_original_context: Size | None = None
    rope_low_freq_factor: PositiveFloat = 1.0
    rope_high_freq_factor: PositiveFloat = 4.0
    rope_beta_slow: PositiveFloat = 1.0
    rope_beta_fast: PositiveFloat = 32.0
    rope_truncate: bool = True
    rope_attention_factor: PositiveFloat | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["pre", "post"] = "pre"
    norm_eps: PositiveFloat = 1e-5
    qk_norm: bool = False
    activation: Literal["gelu", "swiglu", "relu"] = "gelu"
    bias: bool = True
    qkv_bias: bool | None = None
    mlp_bias: bool | None = None
    tied_head: bool = True
    scale_embeddings: bool = False
    embedding_norm: bool = False
    zero_init: bool = False
    head_std: NonNegativeFloat | None = None
    dropout: BelowOne = 0.0

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def hidden_width(self) -> int:
        return self.hidden or 4 * self.width

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_mlp_bias(self) -> bool:
        return self.bias if self.mlp_bias is None else self.mlp_bias

    @property
    def token_width(self) -> int:
        """Of a token's own vector. Concatenated sinusoids take a quarter of the width."""
        return self.width - self.width // 4 * (self.positions == "sinusoidal_concat")

    @pydantic.model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(
                f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}), "
                "unless model.head_size is set"
            )
        if self.heads % self.key_heads:
            raise ValueError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})"
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(
                f"rotary positions need an even model.head_size, not {self.head_width}"
            )
        if self.positions == "sinusoidal_concat" and self.width < 4:
            raise ValueError("concatenated positions need a model.width of at least 4")
        return self

    @pydantic.model_validator(mode="after")
    def _check_rope_scaling(self) -> Self:
        kind, needed = self.rope_scaling, ROPE_SETTINGS[self.rope_scaling]
        if kind != "none" and self.positions != "rotary":
            raise ValueError("model.rope_scaling needs model.positions=rotary")
        for key in sorted(set().union(*ROPE_SETTINGS.values()).difference(needed)):
            if getattr(self, key) != ModelConfig.model_fields[key].default:
                raise ValueError(f"model.{key} has no effect with model.rope_scaling={kind}")
        if "rope_original_context" in needed and self.rope_original_context is None:
            raise ValueError(f"model.rope_scaling={kind} needs model.rope_original_context")
        if self.rope_high_freq_factor < self.rope_low_freq_factor:
            raise ValueError("model.rope_high_freq_factor is below model.rope_low_freq_factor")
        if self.rope_beta_fast < self.rope_beta_slow:
            raise ValueError("model.rope_beta_fast is below model.rope_beta_slow")
        if kind == "yarn" and self.rope_theta <= 1:
            raise ValueError("model.rope_scaling=yarn needs a model.rope_theta above 1")
        return self


class DataConfig(Section):
    sources: OneOrMany = ()
    tokenizer: str = "bpe:4096"
    val: OneOrMany = ()
    max_tokens: PositiveInt | None = None
    column: str | None = None
    encoding: str | None = None
    split_on: Annotated[str, Field(min_length=1)] | None = None
    exclude: OneOrMany = ()
    skip_broken: bool = False
    template: str | None = None
    extract: bool = False
    weights: Annotated[tuple[NonNegativeFloat, ...], pydantic.BeforeValidator(_by_commas)] = ()
    # The rules by which files are read and split. A stored run that names none has the first.
    recipe: Annotated[int, Field(ge=1, le=2)] = 2

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and not any(self.weights):
            raise ValueError("data.weights are all 0")
        if self.recipe == 1 and (self.weights or self.extract):
            raise ValueError("data.weights and data.extract need data.recipe=2")
        return self


class TrainConfig(Section):
    objective: Literal["causal"] = "causal"
    steps: Annotated[int, Field(gt=0, lt=2**63)] = 1000
    batch_size: Size = 16
    sequence_length: Annotated[int, Field(ge=2)] | None = None
    isolate_documents: bool = False
    init: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    precision: Precision = "auto"
    deterministic: bool = False
    microbatches: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    remat: bool | None = None
    scan: bool | None = None
    attention: Literal["auto", "plain", "cudnn", "splash"] = "auto"
    loss_chunks: PositiveInt | None = None
    z_loss: NonNegativeFloat = 0.0
    patience: NonNegativeInt = 0
    eval_every: NonNegativeInt = 250
    eval_tokens: PositiveInt = 32_768
    final_eval_tokens: PositiveInt = 2_097_152
    sample_prompt: str = ""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 6e-4
    embedding_multiplier: PositiveFloat = 1.0
    vector_multiplier: PositiveFloat = 1.0
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    epsilon: PositiveFloat = 1e-8
    muon_learning_rate: PositiveFloat = 0.02
    muon_momentum: BelowOne = 0.9
    muon_steps: Annotated[int, Field(ge=1, le=5)] = 5
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat = 1.0
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    decay_fraction: Fraction = 0.6
    decay_steps: PositiveInt | None = None
    final_fraction: Fraction = 0.0

    @pydantic.model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.decay_steps and self.schedule != "wsd":
            raise ValueError("optimizer.decay_steps needs optimizer.schedule=wsd")
        return self


class CheckpointConfig(Section):
    every: PositiveInt = 250
    minutes: NonNegativeFloat = 15
    keep: PositiveInt | Literal["all"] = 2
    keep_best: bool = True


class ParallelConfig(Section):
    mode: Literal["pmap", "mesh"] = "pmap"
    shard_optimizer: bool = False
    fsdp: PositiveInt | None = None
    tensor: PositiveInt = 1
    heartbeat_seconds: Annotated[int, Field(ge=5)] = 60

    @pydantic.model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "pmap" and max(self.fsdp or 1, self.tensor) > 1:
            raise ValueError("parallel.fsdp and parallel.tensor need parallel.mode=mesh")
        return self


class LogConfig(Section):
    tensorboard: bool = False
    wandb: str | None = None
    profile: bool = False
    sample_every: NonNegativeInt = 0
    tasks: Annotated[tuple[str, ...], pydantic.BeforeValidator(_by_commas)] = ()
    tasks_every: PositiveInt = 1000
    tasks_limit: PositiveInt | None = 200
    data_dir: str | None = None


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    log: LogConfig = LogConfig()

    @property
    def sequence_length(self) -> int:
        return min(self.train.sequence_length or self.model.context, self.model.context)

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.sequence_length

    @pydantic.model_validator(mode="after")
    def _check_patience(self) -> Self:
        if self.train.patience and not (self.train.eval_every and self.checkpoint.keep_best):
            raise ValueError("train.patience needs train.eval_every and checkpoint.keep_best")
        return self

    def flat(self) -> dict[str, Any]:
        """The settings by their dotted names, such as `model.width`."""
        sections = self.model_dump(mode="json")
        return {f"{name}.{key}": v for name, keys in sections.items() for key, v in keys.items()}

    def changed(self, settings: Mapping[str, Any], origin: str = "the overrides") -> "Config":
        """A copy with other values for some dotted names. Text is converted to each key's type."""
        merged = self.flat()
        for name, value in settings.items():
            if name not in merged:
                same_key = [known for known in merged if known.endswith(f".{name}")]
                raise UserError(
                    f"Unknown setting {name} in {origin}. {suggest(name, same_key or merged)}"
                )
            merged[name] = _from_text(name, value) if isinstance(value, str) else value
        sections: dict[str, dict[str, Any]] = {}
        for name, value in merged.items():
            section, key = name.split(".")
            sections.setdefault(section, {})[key] = value
        try:
            return Config.model_validate(sections)
        except pydantic.ValidationError as error:
            raise UserError(f"Bad setting in {origin}: {explain(error)}.") from None


class Request(NamedTuple):
    """Where a run's settings came from."""

    preset: str | None  # that the command named, or that its file builds on
    keys: tuple[str, ...]  # that the user set


def _from_text(name: str, text: str) -> object:
    """Reads 10B, 1.5M, 20k and 1e9 as counts, and `none` or `auto` as unset, where a key allows."""
    section, key = name.split(".")
    field = type(getattr(Config(), section)).model_fields[key].annotation
    kinds = {(get_args(kind) or [kind])[0] for kind in get_args(field) or [field]}
    if NoneType in kinds and str not in kinds and text.lower() in ("none", "auto"):
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?)([kmbt]?)", text.lower())
    if match and int in kinds:
        number = Decimal(match[1]) * 1000 ** " kmbt".index(match[2] or " ")
        if number == int(number):
            return int(number)
    return text
