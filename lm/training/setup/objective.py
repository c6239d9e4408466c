"""Checking that a run's objective, model and data go together."""

from lm.config.kinds import use_of
from lm.config.schema import Config
from lm.errors import UserError

SHORTEST_ROW = 4  # room for a token to hide, and one to tell it by


def check_objective(config: Config) -> None:
    model, train, data = config.model, config.train, config.data
    objective = train.objective
    if objective == "classify":
        needs = {"--column, for the texts": data.column, "--label, for the labels": data.label}
        if missing := [option for option, name in needs.items() if not name]:
            raise UserError(f"A classifier needs a column's name as {', and '.join(missing)}.")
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
