"""The kinds of model, and what each is for. This is the one place that tells them apart.

Code that differs by kind keeps a table by `ModelKind` or by `Use`, and does not ask again.
"""

from dataclasses import dataclass
from typing import Literal

from lm.config.model import ModelConfig
from lm.errors import UserError

Use = Literal["continue text", "fill in [MASK]", "classify"]


@dataclass(frozen=True)
class ModelKind:
    objective: str  # the built-in one that makes such a model
    description: str
    use: Use | None
    advice: str  # for someone who asks it for another use


_TEACH_LABELS = "`lm train classify --init MODEL --data TABLE --column NAME --label NAME`"
_FILL = f'Use `lm fill MODEL "It was a [MASK] day."`, or fine-tune it with {_TEACH_LABELS}.'

CAUSAL = ModelKind("causal", "a causal model, as GPT is", "continue text", "Use `lm sample`.")
ENCODER_DECODER = ModelKind("seq2seq", "an encoder-decoder", "continue text", "Use `lm sample`.")
MASKED = ModelKind("masked", "a masked model, as BERT is", "fill in [MASK]", _FILL)
PERMUTATION = ModelKind("permutation", "a permutation model, as XLNet is", "fill in [MASK]", _FILL)
CLASSIFIER = ModelKind(
    "classify",
    "a classifier",
    "classify",
    "Use `lm classify` on new text, or `lm score` on a table.",
)
HEADLESS = ModelKind(
    "",
    "a model with no head",
    None,
    "Train it one for tokens with `lm train --init MODEL --data TEXT`.",
)


def pretrained_kind(model: ModelConfig) -> ModelKind:
    """What its blocks were made for, whichever head it has now."""
    if model.encoder_layers:
        return ENCODER_DECODER
    return {"causal": CAUSAL, "masked": MASKED, "permutation": PERMUTATION}[model.family]


def kind_of(model: ModelConfig) -> ModelKind:
    if model.labels:
        return CLASSIFIER
    return pretrained_kind(model) if model.lm_head else HEADLESS


def check_use(name: str, model: ModelConfig, wanted: Use) -> None:
    if kind_of(model).use != wanted:
        raise cannot(name, model, wanted)


def cannot(name: str, model: ModelConfig, wanted: Use, purpose: str = "") -> UserError:
    """`purpose` says what the use is wanted for, where a command's name does not."""
    kind = kind_of(model)
    advice = kind.advice
    if wanted == "classify" and kind is not ENCODER_DECODER:
        advice = f"Teach it labels first, with {_TEACH_LABELS}."
    return UserError(f"{name} is {kind.description}, so it cannot {purpose or wanted}. {advice}")
