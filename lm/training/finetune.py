"""Starting from another model: its shape and tokenizer replace those in the settings."""

from collections.abc import Collection

from lm.config import Config, ModelConfig
from lm.errors import UserError
from lm.storage.checkpoints import Arrays
from lm.storage.models import StoredModel


def adopt_shape(config: Config, shape: ModelConfig, asked: Collection[str]) -> Config:
    """`asked` has the keys that the user set. Only dropout and a shorter context may differ."""
    ours, init = config.flat(), config.train.init
    theirs = {f"model.{key}": value for key, value in shape.model_dump().items()}
    theirs |= {"model.dropout": config.model.dropout, "data.tokenizer": init}
    if "model.context" in asked and config.model.context <= shape.context:
        theirs["model.context"] = config.model.context
    for key in asked:
        if key in theirs and ours[key] != theirs[key]:
            there = "" if key == "data.tokenizer" else f", where it is {theirs[key]}"
            raise UserError(
                f"{key} is {ours[key]}, but --init takes it from {init}{there}. Leave it out."
            )
    # A preset's batch is sized for its own context, not for the model's.
    length = min(config.sequence_length, theirs["model.context"])
    return config.changed(theirs | {"train.sequence_length": length})


def initial_weights(model: StoredModel, config: Config) -> Arrays:
    weights = dict(model.read_parameters())
    if "positions.embedding" in weights:
        weights["positions.embedding"] = weights["positions.embedding"][: config.model.context]
    return weights
