"""Every setting of a run, and how values from TOML or the command line are checked."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_origin

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo

from lm.config.addresses import redact
from lm.config.base import (
    MAX_LAYERS,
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
    """What the model learns. The built-in objectives are `causal`, `seq2seq`, `masked`,
    `permutation` and `classify`, and a plug-in may add others."""
    steps: Adjustable[Annotated[int, Field(gt=0, lt=2**63)]] = 1000
    """The length of the run, and so of its learning-rate schedule."""
    epochs: OfEpochs[Annotated[float, Field(gt=0, le=1e6)] | None] = None
    """The number of passes over the corpus. It decides `train.steps`, unless you set those
    yourself."""
    min_steps: Adjustable[NonNegativeInt] = 0
    """The fewest steps that a preset's `train.epochs` may come to. If you set the epochs yourself,
    the preset's minimum does not apply."""
    batch_size: Fixed[Size] = 16
    """The number of sequences in a step, over all devices. For a classifier, it counts examples."""
    sequence_length: Fixed[Annotated[int, Field(ge=2)] | None] = None
    """The number of tokens in a training sequence, on each side of an encoder-decoder. If it is
    unset or larger than `model.context`, the context is used."""
    isolate_documents: Fixed[bool] = False
    """Whether attention stays inside each document, where a sequence holds several."""
    predicted_share: Fixed[Annotated[float, Field(gt=0, lt=1)]] = 0.15
    """The share of the tokens that the `masked` and `permutation` objectives predict."""
    row_examples: Fixed[Size | None] = None
    """How many of a classifier's examples share a sequence. It must divide the batch size. If
    unset, it is chosen to suit the data."""
    row_length: Fixed[Size | None] = None
    """The number of tokens in each of a classifier's sequences. If unset, it is chosen to suit the
    data."""
    init: Inherited[Paths[str | None]] = None
    """The model to start from. Its flag is `--init`. A preset leaves it as an empty string to say
    that a model must be named."""
    seed: Fixed[Annotated[int, Field(ge=0, lt=2**31)]] = 0
    """The seed of the initial weights, the order of the data and dropout. Another release may draw
    other initial weights from it."""
    precision: Adjustable[Precision] = "auto"
    """The precision of matrix products, and on an accelerator, of activations too. `auto` is
    bfloat16 where that is faster, and float32 elsewhere or when `--init` names a Pythia model. On a
    CPU, it keeps a run that began in float32 in it."""
    deterministic: Adjustable[bool] = False
    """Whether a GPU is made to give the same results every time."""
    microbatches: PerLaunch[PositiveInt | None] = None
    """The number of pieces in which each device computes its share of a batch. If unset, it is
    chosen so that the step fits in memory."""
    memory_gb: PerLaunch[PositiveFloat | None] = None
    """The memory of one device in GB, which the step must fit in. If unset, lm finds it out."""
    remat: PerLaunch[bool | None] = None
    """Whether each block is computed again in the backward pass, to save memory. If unset, it is
    chosen so that the step fits in memory."""
    scan: PerLaunch[bool | None] = None
    """Whether the blocks run as a loop, which compiles faster. If unset, the model's depth
    decides."""
    attention: PerLaunch[Literal["auto", "plain", "blocked", "cudnn", "splash"]] = "auto"
    """The attention kernel. `blocked` is for CPUs, `cudnn` for NVIDIA GPUs and `splash` for TPUs,
    and `plain` runs anywhere. `auto` takes the device's own kernel where that can run."""
    loss_chunks: PerLaunch[PositiveInt | None] = None
    """The number of pieces in which the logits are computed, rounded up to a divisor of a
    sequence's predictions. If unset, it is chosen so that the step fits in memory."""
    z_loss: Fixed[NonNegativeFloat] = 0.0
    """The weight of the penalty log(Z)², where Z is the softmax's denominator. It keeps the logits
    from drifting. The logged loss leaves it out."""
    label_smoothing: Fixed[BelowOne] = 0.0
    """The share of each target's probability that is spread over all tokens. The logged loss leaves
    it out."""
    patience: Adjustable[NonNegativeInt] = 0
    """The run stops after this many validations with no improvement. With 0, it never stops
    early."""
    new_text: PerLaunch[bool] = False
    """Your word that the run which `--init` or `--branch` names was trained on none of this text.
    It is needed only where lm cannot check that itself."""
    eval_every: Adjustable[NonNegativeInt] = 250
    """The number of steps between validations. With 0, only the last step is validated."""
    eval_tokens: Adjustable[PositiveInt] = 32_768
    """The most tokens that a validation during the run scores. For a classifier, it counts
    examples."""
    final_eval_tokens: Adjustable[PositiveInt] = 2_097_152
    """The most tokens that the last validation scores."""
    sample_prompt: Adjustable[str] = ""
    """The text that the run's samples start with. If it is empty, a sample starts a new document,
    or answers one of the run's examples. On `builtin:python`, it starts with `def`."""


class OptimizerConfig(PluggableSection):
    name: Inherited[str] = "adamw"
    """The optimizer. `adamw` updates all weights with AdamW. `muon` updates the blocks' matrices
    with Muon, and the rest with Adam. A plug-in may add others."""
    learning_rate: Fixed[PositiveFloat] = 6e-4
    """Adam's peak learning rate."""
    embedding_multiplier: Fixed[PositiveFloat] = 1.0
    """The factor on Adam's rate for the embeddings of tokens and positions."""
    vector_multiplier: Fixed[PositiveFloat] = 1.0
    """The factor on Adam's rate for biases and for the norms' gains."""
    lora_multiplier: Fixed[PositiveFloat] = 10.0
    """The factor on Adam's rate for LoRA's adapters."""
    fast_tokens: Fixed[TokenIds] = ()
    """The ids of tokens whose embeddings learn faster, by `optimizer.lora_multiplier`, when all
    weights are tuned. With `--init`, the default is the added tokens that occur in the corpus."""
    beta1: Fixed[BelowOne] = 0.9
    """The decay of Adam's running mean of the gradient."""
    beta2: Fixed[BelowOne] = 0.95
    """The decay of Adam's running mean of the squared gradient."""
    epsilon: Fixed[PositiveFloat] = 1e-8
    """The small number that is added to Adam's denominator."""
    muon_learning_rate: Fixed[PositiveFloat] = 0.02
    """Muon's peak learning rate."""
    muon_momentum: Fixed[BelowOne] = 0.9
    """Muon's Nesterov momentum."""
    muon_low_momentum: Fixed[BelowOne | None] = None
    """If set, Muon's momentum starts at this, rises to `optimizer.muon_momentum` over 400 steps,
    and falls back as the learning rates fall."""
    muon_cautious_decay: Fixed[bool] = False
    """Whether Muon decays only the weights that its update already moves towards zero, by a decay
    that falls as the learning rates do."""
    muon_steps: Fixed[Annotated[int, Field(ge=1, le=5)]] = 5
    """The number of Newton-Schulz steps in each of Muon's updates. Fewer are cheaper and
    rougher."""
    weight_decay: Fixed[NonNegativeFloat] = 0.1
    """The decoupled weight decay. It acts only on the blocks' matrices, or on their adapters."""
    clip_norm: Fixed[NonNegativeFloat] = 1.0
    """The largest global norm that a gradient may have. With 0, gradients are not clipped."""
    schedule: Fixed[Literal["cosine", "wsd", "inverse_sqrt"]] = "cosine"
    """How the learning rates change after the warm-up. `cosine` lowers them along a cosine. `wsd`
    holds them, and then lowers them linearly. `inverse_sqrt`, from the 2017 paper, multiplies them
    by √(warm-up steps / step)."""
    warmup_steps: Fixed[NonNegativeInt] = 0
    """The number of steps over which the learning rates rise linearly to their peaks."""
    decay_fraction: Fixed[Fraction] = 0.6
    """Under `wsd`, the share of the steps after the warm-up over which the rates fall."""
    decay_steps: Fixed[PositiveInt | None] = None
    """Under `wsd`, the number of last steps over which the rates fall. If set, it takes the place
    of `optimizer.decay_fraction`, as in a cooldown."""
    final_fraction: Fixed[Fraction] = 0.0
    """The share of the peak rates at which `cosine` and `wsd` end."""

    @pydantic.model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.decay_steps and self.schedule != "wsd":
            raise ValueError("optimizer.decay_steps needs optimizer.schedule=wsd")
        if self.schedule == "inverse_sqrt" and not self.warmup_steps:
            raise ValueError("optimizer.schedule=inverse_sqrt needs optimizer.warmup_steps")
        return self


class LoraConfig(Section):
    rank: Inherited[Annotated[int, Field(ge=0, le=4096)]] = 0
    """The rank of the adapters that are trained while the model stays frozen. With 0, LoRA is
    off."""
    alpha: Inherited[PositiveFloat] = 16.0
    """Each adapter's product is multiplied by this number, divided by the rank."""
    targets: Inherited[Annotated[tuple[Matrix, ...], pydantic.BeforeValidator(by_commas)]] = (
        get_args(Matrix)
    )
    """The matrices that get adapters."""
    tokens: Inherited[TokenIds] = ()
    """The ids of tokens whose embeddings are trained too. If empty, they are the added tokens that
    occur in the corpus."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class CheckpointConfig(Section):
    every: Adjustable[PositiveInt] = 250
    """The number of steps between saves. The last step is always saved."""
    minutes: Adjustable[NonNegativeFloat] = 15
    """The run also saves once this many minutes have passed since the last save. 0 turns that
    off."""
    keep: Remembered[PositiveInt | Literal["all"]] = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Remembered[bool] = True
    """Whether the step with the lowest validation loss is also saved and kept."""


class ParallelConfig(Section):
    mode: PerLaunch[Literal["pmap", "mesh"]] = "pmap"
    """How the work is divided among devices. Under `pmap`, each holds the whole model. A `mesh` can
    divide the model itself."""
    shard_optimizer: PerLaunch[bool] = False
    """Under `pmap`, whether the optimizer's state is divided among the devices. A mesh always
    divides it."""
    fsdp: PerLaunch[PositiveInt | None] = None
    """On a mesh, the number of devices among which the parameters are divided. If unset, it is as
    many as divide the model's width."""
    tensor: PerLaunch[PositiveInt] = 1
    """On a mesh, the number of devices that split the work of each layer."""
    heartbeat_seconds: PerLaunch[Annotated[int, Field(ge=5)]] = 60
    """How long a host may be silent before the others give up on it."""

    @pydantic.model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "pmap" and max(self.fsdp or 1, self.tensor) > 1:
            raise ValueError("parallel.fsdp and parallel.tensor need parallel.mode=mesh")
        return self


class LogConfig(Section):
    tensorboard: PerLaunch[bool] = False
    """Whether the run writes TensorBoard's event files."""
    wandb: PerLaunch[str | None] = None
    """The Weights & Biases project to log to."""
    profile: PerLaunch[bool] = False
    """Whether the run records a profiler trace. Its flag is `--profile`."""
    layers: PerLaunch[bool] = False
    """Whether each step logs the size of every layer's activations, gradient and update, so that
    `lm report` can trace a spike to its layer."""
    sample_every: PerLaunch[NonNegativeInt] = 0
    """The number of steps between samples during the run. With 0, there are none."""
    tasks: PerLaunch[Paths[Words]] = ()
    """The zero-shot tasks to score during the run, each by its name or its file, or `core`."""
    tasks_every: PerLaunch[PositiveInt] = 1000
    """The number of steps between scorings of those tasks. A shorter run is scored at its end."""
    tasks_limit: PerLaunch[PositiveInt | None] = 200
    """The most rows that are scored of each task. If unset, all are."""
    data_dir: PerLaunch[Paths[str | None]] = None
    """The folder that holds those tasks' data, or `demo` for the built-in examples. If unset, the
    data is downloaded."""


class DialConfig(Section):
    depth: Fixed[Annotated[int, Field(gt=0, le=MAX_LAYERS)] | None] = None
    """The depth from which the dial's laws give the whole run. Its flag is `--depth`."""
    minutes: Fixed[Annotated[float, Field(gt=0, le=1e6)] | None] = None
    """The time in which the command must end. It decides the length, and under the preset `dial`,
    the depth too. Its flag is `--minutes`."""
    budget: Fixed[Annotated[float, Field(gt=0, le=1e8)] | None] = None
    """The dollars to spend, which decide as the minutes that they buy would. Its flag is
    `--budget`."""
    price: Fixed[Annotated[float, Field(ge=0.001)] | None] = None
    """What all of the hardware costs an hour, for `dial.budget`. Its flag is `--price`."""
    flops: Fixed[Annotated[float, Field(gt=0, le=1e26)] | None] = None
    """The FLOPs to train with. They decide the length, and under the preset `dial`, the depth too,
    unless that is given."""
    tokens: Fixed[Annotated[int, Field(gt=0, le=10**15)] | None] = None
    """The tokens to train on. They decide the length, and the depth as `dial.flops` does."""
    fastest: Fixed[bool] = False
    """Whether the model gets the parts that no stock architecture has, so that it learns faster
    but cannot be exported. Its flag is `--fastest`."""

    @property
    def seconds(self) -> float | None:
        """That the whole command may take."""
        if self.budget and self.price:
            return 3600 * self.budget / self.price
        return 60 * self.minutes if self.minutes else None

    @property
    def chooses(self) -> bool:
        """Whether it decides any of the run's size."""
        return any((self.depth, self.minutes, self.budget, self.flops, self.tokens))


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
