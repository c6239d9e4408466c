"""Starting from another model: its shape and tokenizer replace those in the settings."""

from collections.abc import Collection
from itertools import chain

from lm.config.model import NOISE, ModelConfig
from lm.config.schema import Config
from lm.data.formats.text_columns import CHATS_READ_WHOLE
from lm.data.store.manifest import Store
from lm.errors import UserError
from lm.exchange.models import StoredModel
from lm.ingest.summary import Summary
from lm.model.lora import adapter_shapes
from lm.objectives import objective_of
from lm.objectives.settings import objective_after
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer
from lm.training.setup.context import context_settings

_SCALING = ("rope_scaling", "rope_factor")


def adopt_shape(
    config: Config, shape: ModelConfig, asked: Collection[str], tokenizer: str | None = None
) -> Config:
    """`asked` has the keys that the user set. Only dropout and the context may differ.

    `tokenizer` names the one that a model with none of its own is given.
    """
    ours, init = config.flat(), config.train.init
    objective = objective_after(config, shape)
    shape = objective.going_on_from(shape)
    theirs = {f"model.{key}": value for key, value in shape.model_dump().items()}
    theirs |= {f"model.{key}": ours[f"model.{key}"] for key in (*NOISE, "labels")}
    theirs["data.tokenizer"] = tokenizer or init
    theirs["train.objective"] = objective.config.train.objective
    theirs |= context_settings(config, shape, asked)
    for key in asked:
        # A plug-in's settings are still text here.
        if key in theirs and ours[key] not in (theirs[key], str(theirs[key])):
            there = "" if key == "data.tokenizer" else f", where it is {theirs[key]}"
            raise UserError(
                f"{key} is {ours[key]}, but --init takes it from {init}{there}. Leave it out."
            )
    _check_token_settings(config, shape.vocab_size or 0, init)
    if config.lora.rank and not adapter_shapes(shape, config.lora):
        raise UserError(
            f"{init} has none of the matrices in lora.targets ({', '.join(config.lora.targets)}) "
            "as a linear layer that LoRA can adapt."
        )
    # A preset's batch is sized for its own context, not for the model's.
    length = min(config.train.sequence_length or config.model.context, theirs["model.context"])
    return config.changed(theirs | {"train.sequence_length": length})


def with_own_tokens(
    config: Config, origin: StoredModel, asked: Collection[str]
) -> tuple[Config, Tokenizer]:
    """A run of lm gains the tokens that the examples need. An imported model keeps its vocabulary.

    So does one whose adapters may train only the embeddings that the user names.
    """
    if origin.run is None or "lora.tokens" in asked:
        return config, origin.tokenizer
    tokenizer = objective_of(config).example_format.with_own_tokens(origin.tokenizer)
    if not origin.gains_tokens(tokenizer):
        return config, tokenizer
    rows = max(config.model.vocab_size or 0, tokenizer.vocab_size)  # Padding may have room.
    return config.changed({"model.vocab_size": rows}), tokenizer


def describe_changes(origin: StoredModel, config: Config, tokenizer: Tokenizer) -> list[str]:
    """For the plan: how the run's model differs from the one that it starts from."""
    lines = []
    if origin.gains_tokens(tokenizer):
        new = range(origin.tokenizer.vocab_size, tokenizer.vocab_size)
        spellings = " ".join(map(tokenizer.spelling, new))
        lines.append(f"Turns: the model gains a chat template, and the tokens {spellings}.")
    model, before = config.model, origin.config.context
    if model.context > before:
        how = "no scaling of the rotary positions"
        if model.rope_scaling != "none":
            how = f"{model.rope_scaling} scaling by {model.rope_factor:g}"
            if all(getattr(model, key) == getattr(origin.config, key) for key in _SCALING):
                how = f"the {how} that it already had"
        lines.append(f"Context: it grows from {before:,} to {model.context:,} tokens, with {how}.")
    return lines


def _check_token_settings(config: Config, vocab_size: int, model: str | None) -> None:
    for key in ("lora.tokens", "optimizer.fast_tokens"):
        ids = config.flat()[key]
        if beyond := [i for i in ids if i >= vocab_size]:
            raise UserError(f"{key} has {beyond[0]}, and {model} has no such id.")
        if len(set(ids)) < len(ids):
            raise UserError(f"{key} has an id twice.")


def check_chats_are_turns(
    tokenizer: Tokenizer | None, asked: Collection[str], summary: Summary
) -> None:
    """A model with a chat template is prompted through it, and so must be trained through it."""
    files = summary.noted.get(CHATS_READ_WHOLE)
    if files and tokenizer and tokenizer.chat_template and "data.answers_only" not in asked:
        raise UserError(
            f"{files.places[0]} holds conversations, which would be read as plain text, and not "
            "through the model's chat template. Train on them by themselves, with --answers-only. "
            "To take them as text all the same, set data.answers_only=false."
        )


def check_ids(config: Config, store: Store) -> None:
    """A model may have no embedding for a token that was added to its tokenizer."""
    rows = config.model.vocab_size or 0
    if rows >= store.tokenizer.vocab_size:
        return
    with Activity("checking the ids against the model's embeddings"):
        largest = (int(ids.max()) for ids in chain(store.train.blocks(), store.validation.blocks()))
        beyond = next((i for i in largest if i >= rows), None)
    if beyond is not None:
        raise UserError(
            f"The corpus holds {store.tokenizer.decode([beyond])!r}, id {beyond}, but "
            f"{config.train.init} has only {rows} embeddings. Take it out of the text, or add "
            "its row with Transformers' resize_token_embeddings."
        )
