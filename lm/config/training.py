"""The settings that decide what a model learns: `train`, `optimizer` and `lora`."""

from typing import Annotated, Literal, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lm.config.base import (
    BelowOne,
    Fraction,
    PluggableSection,
    Precision,
    Section,
    Size,
    by_commas,
)
from lm.config.rules import (
    Adjustable,
    Fixed,
    Inherited,
    OfEpochs,
    Paths,
    PerLaunch,
)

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
    unset or larger than `model.context`, the context is used. But with `--init`, a larger one
    lengthens a rotary model's context."""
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
