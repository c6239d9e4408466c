"""Every setting of a run, and how values from TOML or the command line are checked."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lm.config.addresses import redact, without_secrets
from lm.config.base import BelowOne, Fraction, OneOrMany, Precision, Section, Size, by_commas
from lm.config.model import ModelConfig
from lm.errors import UserError, explain, suggest

Name = str | tuple[str, str]  # a SOURCE, or two files of pairs
TokenIds = Annotated[tuple[NonNegativeInt, ...], pydantic.BeforeValidator(by_commas)]
Matrix = Literal["query", "key", "value", "output", "gate", "up", "down"]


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
    extract: bool = True
    prompt: str | None = None
    answer: str | None = None
    pairs: tuple[str, str] | None = None
    val_pairs: tuple[str, str] | None = None
    answers_only: bool = False
    ignore_columns: Annotated[tuple[str, ...], pydantic.BeforeValidator(by_commas)] = ()
    second_column: str | None = None
    label: str | None = None
    weights: Annotated[tuple[NonNegativeFloat, ...], pydantic.BeforeValidator(by_commas)] = ()
    # No setting: `Config` derives it. A prompt and its answer are then two texts, and not one.
    for_encoder: bool = Field(default=False, exclude=True)
    # Likewise: the model's labels, which are classes even if they are spelled as `none` is.
    known_labels: tuple[str, ...] = Field(default=(), exclude=True)

    @property
    def has_examples(self) -> bool:
        """Whether the rows are prompts with answers, or texts with labels, and not documents."""
        return bool(self.answers_only or self.prompt or self.has_pairs or self.label)

    @property
    def text_columns(self) -> tuple[str, ...]:
        """Of a classifier's one text, or its pair."""
        return tuple(filter(None, (self.column, self.second_column)))

    @property
    def has_pairs(self) -> bool:
        """Whether the templates may be left out, for the columns `source` and `target`."""
        return bool(self.pairs or self.val_pairs or self.for_encoder)

    @property
    def training(self) -> list[Name]:
        return [*self.sources, *filter(None, [self.pairs])]

    @property
    def held_out(self) -> list[Name]:
        return [*self.val, *filter(None, [self.val_pairs])]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.sources, *(self.pairs or ()))

    @pydantic.field_validator("sources", "val", "pairs", "val_pairs", mode="before")
    @classmethod
    def _split_off_secrets(cls, names: object) -> object:
        """Here, so that nothing which stores or shows settings ever has them."""
        if isinstance(names, list | tuple):
            return [cls._split_off_secrets(name) for name in names]
        return without_secrets(names) if isinstance(names, str) else names

    @pydantic.model_validator(mode="after")
    def _check_examples(self) -> Self:
        if (self.prompt is None) != (self.answer is None) and not self.has_pairs:
            raise ValueError("--prompt and --answer go together")
        if self.label and self.label in self.text_columns:
            raise ValueError(f"{self.label} cannot be the column of both the texts and the labels")
        if self.second_column and not self.label:
            raise ValueError("--second-column is for a classifier, so it needs --label")
        for key in ("prompt", "pairs", "val_pairs", "answers_only", "template", "split_on"):
            if self.label and getattr(self, key):
                flag = key.replace("_", "-")
                raise ValueError(f"with --label, texts come from --column, and not from --{flag}")
        for key in ("template", "split_on", *["column"] * bool(self.prompt)):
            if getattr(self, key) and self.has_examples:
                flag = key.replace("_", "-")
                raise ValueError(f"--{flag} is for documents, and not for prompts and answers")
        return self

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and not any(self.weights):
            raise ValueError("data.weights are all 0")
        return self


class TrainConfig(Section):
    objective: Literal["causal", "seq2seq", "masked", "permutation", "classify"] = "causal"
    steps: Annotated[int, Field(gt=0, lt=2**63)] = 1000
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    min_steps: NonNegativeInt = 0
    batch_size: Size = 16
    sequence_length: Annotated[int, Field(ge=2)] | None = None
    isolate_documents: bool = False
    predicted_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    row_examples: Size | None = None
    row_length: Size | None = None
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
    label_smoothing: BelowOne = 0.0
    patience: NonNegativeInt = 0
    new_text: bool = False
    eval_every: NonNegativeInt = 250
    eval_tokens: PositiveInt = 32_768
    final_eval_tokens: PositiveInt = 2_097_152
    sample_prompt: str = ""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 6e-4
    embedding_multiplier: PositiveFloat = 1.0
    vector_multiplier: PositiveFloat = 1.0
    lora_multiplier: PositiveFloat = 10.0
    fast_tokens: TokenIds = ()  # whose embeddings have LoRA's rate, where all weights are tuned
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    epsilon: PositiveFloat = 1e-8
    muon_learning_rate: PositiveFloat = 0.02
    muon_momentum: BelowOne = 0.9
    muon_steps: Annotated[int, Field(ge=1, le=5)] = 5
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat = 1.0
    schedule: Literal["cosine", "wsd", "inverse_sqrt"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    decay_fraction: Fraction = 0.6
    decay_steps: PositiveInt | None = None
    final_fraction: Fraction = 0.0

    @pydantic.model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.decay_steps and self.schedule != "wsd":
            raise ValueError("optimizer.decay_steps needs optimizer.schedule=wsd")
        if self.schedule == "inverse_sqrt" and not self.warmup_steps:
            raise ValueError("optimizer.schedule=inverse_sqrt needs optimizer.warmup_steps")
        return self


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    alpha: PositiveFloat = 16.0
    targets: Annotated[tuple[Matrix, ...], pydantic.BeforeValidator(by_commas)] = get_args(Matrix)
    # The ids whose embeddings are trained too. By default, the added tokens in the corpus.
    tokens: TokenIds = ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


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
    tasks: Annotated[tuple[str, ...], pydantic.BeforeValidator(by_commas)] = ()
    tasks_every: PositiveInt = 1000
    tasks_limit: PositiveInt | None = 200
    data_dir: str | None = None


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
    def window_length(self) -> int:
        """How much of the corpus a row holds. BERT's also has [CLS] and [SEP]."""
        return self.sequence_length - 2 * (self.train.objective == "masked")

    @property
    def predictions(self) -> int:
        """The most that a row makes. Where only some tokens are, it is rounded to divide well."""
        if self.train.objective == "classify":
            return self.train.row_examples or 1
        if self.train.objective in ("masked", "permutation"):
            return 4 * math.ceil(self.train.predicted_share * self.window_length / 4)
        return self.sequence_length

    @property
    def stream_length(self) -> int:
        """What the blocks see of a row. XLNet's query stream follows the tokens."""
        return self.sequence_length + self.predictions * (self.train.objective == "permutation")

    @property
    def trains_embeddings(self) -> bool:
        return not self.lora.rank or bool(self.lora.tokens)

    @property
    def has_segments(self) -> bool:
        """Whether what is packed into one sequence is kept apart."""
        is_padded = self.data.has_examples or self.train.objective == "masked"
        return self.train.isolate_documents or is_padded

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
        if self.lora.tokens and (self.train.objective != "causal" or self.model.encoder_layers):
            raise ValueError("lora.tokens is only for train.objective=causal")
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
            raise UserError(redact(f"Bad setting in {origin}: {explain(error)}.")) from None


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
