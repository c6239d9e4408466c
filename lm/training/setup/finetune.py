"""Starting from another model: its shape and tokenizer replace those in the settings."""

from collections.abc import Collection
from itertools import chain
from typing import get_args

from lm.config.model import NOISE, Family, ModelConfig
from lm.config.schema import Config
from lm.data.store.manifest import Store
from lm.errors import UserError
from lm.ingest.sources.columns import CHATS_READ_WHOLE
from lm.ingest.summary import Summary
from lm.model.lora import adapter_shapes
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer


def adopt_shape(
    config: Config, shape: ModelConfig, asked: Collection[str], tokenizer: str | None = None
) -> Config:
    """`asked` has the keys that the user set. Only dropout and a shorter context may differ.

    `tokenizer` names the one that a model with none of its own is given.
    """
    ours, init = config.flat(), config.train.init
    objective = _objective_for(config, shape)
    if objective != "classify":  # A model that came with no head gets a new one.
        shape = shape.model_copy(update={"lm_head": True})
    theirs = {f"model.{key}": value for key, value in shape.model_dump().items()}
    theirs |= {f"model.{key}": ours[f"model.{key}"] for key in (*NOISE, "labels")}
    theirs["data.tokenizer"] = tokenizer or init
    theirs["train.objective"] = objective
    if "model.context" in asked and config.model.context <= shape.context:
        theirs["model.context"] = config.model.context
    for key in asked:
        if key in theirs and ours[key] != theirs[key]:
            there = "" if key == "data.tokenizer" else f", where it is {theirs[key]}"
            raise UserError(
                f"{key} is {ours[key]}, but --init takes it from {init}{there}. Leave it out."
            )
    if beyond := [i for i in config.lora.tokens if i >= (shape.vocab_size or 0)]:
        raise UserError(f"lora.tokens has {beyond[0]}, and {init} has no such id.")
    if len(set(config.lora.tokens)) < len(config.lora.tokens):
        raise UserError("lora.tokens has an id twice.")
    if config.lora.rank and not adapter_shapes(shape, config.lora):
        raise UserError(f"{init} has none of the matrices in lora.targets, since it has no gate.")
    # A preset's batch is sized for its own context, not for the model's.
    length = min(config.train.sequence_length or config.model.context, theirs["model.context"])
    return config.changed(theirs | {"train.sequence_length": length})


def _objective_for(config: Config, shape: ModelConfig) -> str:
    """A model goes on under the objective that it was made for, or becomes a classifier."""
    init, wanted = config.train.init, config.train.objective
    if shape.encoder_layers:
        if wanted == "classify":
            raise UserError(f"{init} is an encoder-decoder. Classify with a GPT, BERT or XLNet.")
        return "seq2seq"
    if wanted == "classify":
        return wanted
    if shape.labels:
        raise UserError(f"{init} is a classifier, which only `lm train classify` can go on from.")
    if not shape.lm_head and config.lora.rank:
        raise UserError(f"{init} has no head to predict tokens with, and LoRA trains none.")
    if wanted == "seq2seq":
        raise UserError(
            f"{init} has no encoder, so train.objective=seq2seq cannot train it. To teach it "
            "pairs, use the instruct preset."
        )
    if wanted not in (shape.family, "causal") and wanted in get_args(Family):
        raise UserError(
            f"{init} is a {shape.family} model, so train.objective={wanted} cannot train it. To "
            "go on with its own objective, use the finetune preset."
        )
    return wanted if shape.is_causal else shape.family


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
    if config.train.objective == "masked" and store.tokenizer.mask_id >= rows:
        raise UserError(f"{config.train.init} has no embedding for [MASK], so it cannot be masked.")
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
