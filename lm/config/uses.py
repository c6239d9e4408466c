"""What each kind of model is for. What it cannot do is refused, with the command that suits it."""

from typing import Literal

from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.errors import UserError

Use = Literal["continue text", "fill in [MASK]", "classify"]
SHORTEST_ROW = 4  # room for a token to hide, and one to tell it by


def use_of(model: ModelConfig) -> Use | None:
    if model.labels:
        return "classify"
    if not model.lm_head:
        return None
    return "continue text" if model.is_causal else "fill in [MASK]"


def check_use(name: str, model: ModelConfig, wanted: Use) -> None:
    if (use := use_of(model)) == wanted:
        return
    train = "`lm train classify --init MODEL --data TABLE --column NAME --label NAME`"
    if use == "classify":
        kind, advice = "a classifier", "Use `lm classify` on new text, or `lm score` on a table."
    elif use is None:
        kind, advice = "a model with no head", f"Train it one with {train}."
    elif use == "continue text":
        kind = "an encoder-decoder" if model.encoder_layers else "a causal model, as GPT is"
        advice = "Use `lm sample`."
    else:
        kind = f"a {model.family} model, as {'BERT' if model.family == 'masked' else 'XLNet'} is"
        advice = 'Use `lm fill MODEL "It was a [MASK] day."`, or fine-tune it with ' + train + "."
    if wanted == "classify" and not model.encoder_layers:
        advice = f"Teach it labels first, with {train}."
    raise UserError(f"{name} is {kind}, so it cannot {wanted}. {advice}")


def check_objective(config: Config) -> None:
    """That a new run's objective, model and data go together."""
    model, train, data = config.model, config.train, config.data
    objective = train.objective
    if objective == "classify":
        if not (data.column and data.label):
            raise UserError("A classifier needs --column, with the texts, and --label.")
    elif data.label:
        raise UserError("--label trains a classifier: `lm train classify --init MODEL ...`.")
    elif model.labels or train.row_examples or train.row_length or not model.lm_head:
        raise UserError(
            "model.labels, model.lm_head=false, train.row_examples and train.row_length are for "
            "train.objective=classify."
        )
    if objective in ("masked", "permutation"):
        if data.has_examples:
            raise UserError(
                f"A {objective} model writes no answers. Give it plain text, or teach it labels "
                "with `lm train classify --init MODEL`."
            )
        if train.isolate_documents:
            raise UserError(f"train.objective={objective} takes no train.isolate_documents.")
    if model.is_causal and model.positions == "relative":
        raise UserError("model.positions=relative is for masked and permutation models.")
    if model.encoder_layers and not model.is_causal:
        raise UserError(f"A model of the {model.family} family takes no model.encoder_layers.")
    if use_of(model) != "continue text" or objective == "classify":
        if config.longest_input < (needed := SHORTEST_ROW + bool(data.second_column)):
            raise UserError(f"train.objective={objective} needs sequences of {needed} or more.")
        if config.log.sample_every or config.log.tasks:
            raise UserError("log.sample_every and log.tasks are for models that continue text.")
