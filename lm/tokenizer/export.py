"""Writing a tokenizer in Hugging Face's format."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lm.config import kinds
from lm.config.model import ModelConfig
from lm.files import write_json, write_text
from lm.tokenizer.base import MASK, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.bytelevel import ALPHABET, added_token
from lm.tokenizer.contents import spellings_in, surround_of
from lm.tokenizer.framing import frame_for
from lm.tokenizer.imported import ImportedTokenizer
from lm.tokenizer.metadata import TEMPLATE_FILE
from lm.tokenizer.overrules import CLASS_KEYS, post_processor
from lm.upgrades import Json


class _Inputs(NamedTuple):
    """How Transformers must batch a model's texts."""

    settings: Json  # for tokenizer_config.json
    second_type: int  # the token type of a pair's second text


_PLAIN_INPUTS = {"model_input_names": ["input_ids", "attention_mask"]}
_TYPED_INPUTS = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
_INPUTS = {
    "causal": _Inputs(_PLAIN_INPUTS, 0),
    "masked": _Inputs(_TYPED_INPUTS, 1),
    # Its classifier reads the last position.
    "permutation": _Inputs({**_TYPED_INPUTS, "padding_side": "left"}, 1),
}
_LAST_TYPE = 2  # of XLNet's [CLS]


class _Needed(NamedTuple):
    """The ids that a model needs around its texts."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    last: tuple[int, ...] = ()
    takes_pairs: bool = True


def _for_prompts(model: ModelConfig, tokenizer: Tokenizer) -> _Needed:
    return _Needed(tokenizer.prefix, tokenizer.prefix, takes_pairs=False)


def _for_sources(model: ModelConfig, tokenizer: Tokenizer) -> _Needed:
    end = (tokenizer.eos,)
    return _Needed(tokenizer.prefix, end + tokenizer.prefix, end, takes_pairs=False)


def _whole_frame(model: ModelConfig, tokenizer: Tokenizer) -> _Needed:
    frame = frame_for(model.family, tokenizer)
    return _Needed(frame.before, (frame.between,), frame.after, frame.last)


def _xlnets_own_frame(model: ModelConfig, tokenizer: Tokenizer) -> _Needed:
    """A permutation model that was pretrained here saw its texts bare."""
    needed = _whole_frame(model, tokenizer)
    return needed if needed.last else _Needed()


def _as_in_pretraining(model: ModelConfig, tokenizer: Tokenizer) -> _Needed:
    return _NEEDED[kinds.pretrained_kind(model)](model, tokenizer)


_NEEDED: dict[kinds.ModelKind, Callable[[ModelConfig, Tokenizer], _Needed]] = {
    kinds.CAUSAL: _for_prompts,
    kinds.ENCODER_DECODER: _for_sources,
    kinds.MASKED: _whole_frame,
    kinds.PERMUTATION: _xlnets_own_frame,
    kinds.CLASSIFIER: _whole_frame,
    kinds.HEADLESS: _as_in_pretraining,
}


def write_huggingface_tokenizer(tokenizer: Tokenizer, folder: Path, model: ModelConfig) -> None:
    """An imported file is written as it came, unless the model needs other tokens around a text."""
    record = tokenizer.huggingface_record()
    spellings = spellings_in(record)
    inputs = _INPUTS[model.family]
    settings: dict[str, Any] = {
        # Without this class, AutoTokenizer would replace our splitting with the model type's own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.longest_text,
        "clean_up_tokenization_spaces": False,
        **inputs.settings,
        **{name: spellings[i] for name, i in named_tokens(tokenizer).items()},
    }

    changes: Json = {}
    blank = frame_for(model.family, tokenizer).blank
    if blank == len(spellings) < (model.vocab_size or 0):  # The model has a [MASK] of its own.
        mask = added_token(blank, MASK, special=True) | {"lstrip": tokenizer.joins_spaces}
        changes["added_tokens"] = [*record["added_tokens"], mask]
        settings["mask_token"] = MASK
    needed = _NEEDED[kinds.kind_of(model)](model, tokenizer)
    processor = _post_processor(needed, inputs.second_type, spellings)
    if not _act_alike(record.get("post_processor"), processor, needed.takes_pairs):
        changes["post_processor"] = processor

    file = None
    if isinstance(tokenizer, ImportedTokenizer):
        own = tokenizer.settings
        # WordPiece's class would put [CLS] and [SEP] around any model's texts.
        needs_both = bool(needed.before and needed.after)
        class_fits = tokenizer.kind != "wordpiece" or needs_both
        keeps_class = class_fits and not changes
        settings |= {key: own[key] for key in own if keeps_class or key not in CLASS_KEYS}
        if keeps_class and ("tokenizer_class" in own or not tokenizer.changes):
            file = tokenizer.file
    write_text(folder / "tokenizer.json", file or json.dumps(record | changes, ensure_ascii=False))
    write_json(folder / "tokenizer_config.json", settings)
    if tokenizer.chat_template:
        write_text(folder / TEMPLATE_FILE, tokenizer.chat_template)


def reads_back_as(copy: Tokenizer, original: Tokenizer) -> bool:
    """Formats 1 and 2 let an added "é" hide the byte 0xE9, which no tokenizer.json can drop."""
    if isinstance(original, BpeTokenizer) and original.kind == "bpe":
        letters = (s for s in original.added_tokens if s in ALPHABET)
        if not all(map(str.isascii, letters)):
            read = copy.huggingface_record()
            written = original.huggingface_record()
            return all(read[part] == written[part] for part in ("model", "pre_tokenizer"))
    return copy == original


def named_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """An import keeps its own names, which its chat template may read."""
    end = tokenizer.end_of_text
    if tokenizer.kind == "wordpiece":
        return {"pad_token": end, **tokenizer.metadata.named}
    named = tokenizer.metadata.named or {"bos_token": tokenizer.first_id}
    return {"eos_token": end, "pad_token": end, **named}


def _act_alike(own: Json | None, needed: Json | None, takes_pairs: bool) -> bool:
    if takes_pairs:
        return own == needed
    return surround_of(own)._replace(between=()) == surround_of(needed)._replace(between=())


def _post_processor(needed: _Needed, second_type: int, spellings: list[str]) -> Json | None:
    if not needed.between:
        return None

    def typed(ids: tuple[int, ...], token_type: int) -> list[tuple[str, int]]:
        return [(spellings[i], token_type) for i in ids]

    first = [*typed(needed.before, 0), ("A", 0)]
    second = [("B", second_type), *typed(needed.after, second_type)]
    last = typed(needed.last, _LAST_TYPE)
    return post_processor(
        single=[*first, *typed(needed.after, 0), *last],
        pair=[*first, *typed(needed.between, 0), *second, *last],
        ids={spellings[i]: i for i in needed.before + needed.between + needed.after + needed.last},
    )
