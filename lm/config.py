"""Every setting of a run, and how presets, TOML files and overrides combine into one `Config`."""

import re
import tomllib
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from lm.errors import UserError, suggest

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
OneOrMany = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Precision = Literal["auto", "float32", "bfloat16"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelConfig(Section):
    """The decoder's shape. The defaults are GPT-2 124M."""

    layers: PositiveInt = 12
    width: PositiveInt = 768
    heads: PositiveInt = 12
    kv_heads: PositiveInt | None = None
    head_size: PositiveInt | None = None
    hidden: PositiveInt | None = None
    context: Annotated[int, Field(ge=2)] = 1024
    vocab_size: PositiveInt | None = None
    positions: Literal["learned", "rotary"] = "learned"
    rope_theta: PositiveFloat = 10_000.0
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: PositiveFloat = 1e-5
    qk_norm: bool = False
    activation: Literal["gelu", "swiglu"] = "gelu"
    bias: bool = True
    tied_head: bool = True
    zero_init: bool = False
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

    @model_validator(mode="after")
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


class TrainConfig(Section):
    steps: PositiveInt = 1000
    batch_size: PositiveInt = 16
    microbatches: PositiveInt = 1
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    precision: Precision = "auto"
    eval_every: NonNegativeInt = 250
    eval_tokens: PositiveInt = 32_768
    final_eval_tokens: PositiveInt = 2_097_152
    sample_prompt: str = ""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 6e-4
    embedding_multiplier: PositiveFloat = 1.0
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    muon_learning_rate: PositiveFloat = 0.02
    muon_momentum: BelowOne = 0.9
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat = 1.0
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    decay_fraction: Fraction = 0.6
    final_fraction: Fraction = 0.0


class CheckpointConfig(Section):
    every: PositiveInt = 250
    keep: PositiveInt = 2


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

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
            merged[name] = value
            if isinstance(value, str) and name in _COUNTS:
                merged[name] = _count(value)
        sections: dict[str, dict[str, Any]] = {}
        for name, value in merged.items():
            section, key = name.split(".")
            sections.setdefault(section, {})[key] = value
        try:
            return Config.model_validate(sections)
        except ValidationError as error:
            raise UserError(f"Bad setting in {origin}: {explain(error)}.") from None


_COUNTS = {
    *(f"model.{key}" for key in ("kv_heads", "head_size", "hidden", "vocab_size")),
    *("data.max_tokens", "train.steps", "train.eval_tokens", "train.final_eval_tokens"),
    *("train.eval_every", "optimizer.warmup_steps", "checkpoint.every"),
}


def _count(text: str) -> int | str | None:
    """Reads 10B, 1.5M, 20k and 1e9 as numbers, and `none` as unset. Other text is left as it is."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?)([kmbt]?)", text.lower())
    if match:
        number = Decimal(match[1]) * 1000 ** " kmbt".index(match[2] or " ")
        if number == int(number):
            return int(number)
    return None if text.lower() == "none" else text


def explain(error: ValidationError) -> str:
    """Pydantic's first complaint as a clause that names the key and the value."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is missing"
    complaint = problem["msg"][0].lower() + problem["msg"][1:]
    return (
        f"{key} is {problem['input']!r:.60}, but {complaint.replace('input should', 'it should')}"
    )


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """`{"model": {"width": 8}}` as `{"model.width": 8}`."""
    flat = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            flat.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name] = value
    return flat


def read_toml(path: Path) -> dict[str, Any]:
    raw = path.read_bytes()
    try:
        # Windows editors add byte-order marks, and PowerShell writes UTF-16.
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def presets() -> dict[str, Path]:
    """The shipped presets: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_config(preset: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads a preset by name or a TOML file by path, then applies `overrides`."""
    path = presets().get(str(preset), Path(preset).expanduser())
    if not path.is_file():
        raise UserError(
            f"{preset} is no preset and no TOML file. {suggest(str(preset), presets())}"
        )
    table = read_toml(path)
    base = table.pop("preset", None)
    if base is not None and str(base) not in presets():
        raise UserError(f"{path} names the unknown preset {base}. {suggest(str(base), presets())}")
    start = load_config(base) if base else Config()
    return start.changed(dotted(table), str(path)).changed(dotted(overrides or {}))
