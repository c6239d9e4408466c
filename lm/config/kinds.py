"""What each kind of model is for. What it cannot do is refused, with the command that suits it."""

from typing import Literal

from lm.config.model import ModelConfig
from lm.errors import UserError

Use = Literal["continue text", "fill in [MASK]", "classify"]


def use_of(model: ModelConfig) -> Use | None:
    if model.labels:
        return "classify"
    if not model.lm_head:
        return None
    return "continue text" if model.is_causal else "fill in [MASK]"


def check_use(name: str, model: ModelConfig, wanted: Use, purpose: str = "") -> None:
    """`purpose` says what the use is wanted for, where a command's name does not."""
    if (use := use_of(model)) == wanted:
        return
    train = "`lm train classify --init MODEL --data TABLE --column NAME --label NAME`"
    if use == "classify":
        kind, advice = "a classifier", "Use `lm classify` on new text, or `lm score` on a table."
    elif use is None:
        kind = "a model with no head"
        advice = "Train it one for tokens with `lm train --init MODEL --data TEXT`."
    elif use == "continue text":
        kind = "an encoder-decoder" if model.encoder_layers else "a causal model, as GPT is"
        advice = "Use `lm sample`."
    else:
        kind = f"a {model.family} model, as {'BERT' if model.family == 'masked' else 'XLNet'} is"
        advice = 'Use `lm fill MODEL "It was a [MASK] day."`, or fine-tune it with ' + train + "."
    if wanted == "classify" and not model.encoder_layers:
        advice = f"Teach it labels first, with {train}."
    raise UserError(f"{name} is {kind}, so it cannot {purpose or wanted}. {advice}")
