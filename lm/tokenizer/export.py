"""Writing a tokenizer in Hugging Face's format."""

import json
from pathlib import Path
from typing import Any

from lm.config.model import ModelConfig
from lm.files import write_json, write_text
from lm.tokenizer.base import MASK, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.bytelevel import ALPHABET, QWEN_PATTERN, Json, added_token, pattern_of, steps_of
from lm.tokenizer.contents import around, spellings_in
from lm.tokenizer.framing import frame_for
from lm.tokenizer.imported import ImportedTokenizer
from lm.tokenizer.metadata import TEMPLATE_FILE
from lm.tokenizer.overrules import CLASS_KEYS, template


def write_huggingface_tokenizer(tokenizer: Tokenizer, folder: Path, model: ModelConfig) -> None:
    """An imported file is written as it came, unless the model needs other tokens around a text."""
    record = tokenizer.huggingface_record()
    spellings = spellings_in(record)
    settings: dict[str, Any] = {
        # Without this class, AutoTokenizer would replace our splitting with the model type's own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.longest_text,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    settings |= {name: spellings[i] for name, i in named_tokens(tokenizer).items()}
    if not model.is_causal:
        settings["model_input_names"].insert(1, "token_type_ids")
    if model.family == "permutation":  # Its classifier reads the last position.
        settings["padding_side"] = "left"

    changes: Json = {}
    if model.family == "masked" and tokenizer.mask_id == len(spellings) < (model.vocab_size or 0):
        mask = added_token(len(spellings), MASK, special=True) | {"lstrip": tokenizer.joins_spaces}
        changes["added_tokens"] = [*record["added_tokens"], mask]
        settings["mask_token"] = MASK
    needed = _post_processor(tokenizer, model, spellings)
    if not _frames_alike(record.get("post_processor"), needed, model):
        changes["post_processor"] = needed
    file = None
    if isinstance(tokenizer, ImportedTokenizer):
        own = tokenizer.settings
        # BERT's class would put [CLS] and [SEP] around any model's texts.
        keeps_class = not changes and (tokenizer.kind != "wordpiece" or model.family == "masked")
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
            read, written = copy.huggingface_record(), original.huggingface_record()
            return all(read[part] == written[part] for part in ("model", "pre_tokenizer"))
    return copy == original


def is_qwens(tokenizer: Tokenizer) -> bool:
    """Whether it has the steps that AutoTokenizer builds for any model of the type `qwen2`."""
    record = tokenizer.huggingface_record()
    is_nfc = steps_of(record.get("normalizer")) == [{"type": "NFC"}]
    merges_only = "merges" in record["model"] and not record["model"].get("ignore_merges")
    return is_nfc and merges_only and pattern_of(record) == QWEN_PATTERN


def named_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """An import keeps its own names, which its chat template may read."""
    end = tokenizer.end_of_text
    if tokenizer.kind == "wordpiece":
        return {"pad_token": end, **tokenizer.metadata.named}
    named = tokenizer.metadata.named or {"bos_token": (*tokenizer.prefix, end)[0]}
    return {"eos_token": end, "pad_token": end, **named}


def _frames_alike(own: Json | None, needed: Json | None, model: ModelConfig) -> bool:
    """Only a classifier and an encoder are given pairs of texts."""
    if model.is_causal and not model.labels:
        return around(own)[::2] == around(needed)[::2]
    return own == needed


def _post_processor(tokenizer: Tokenizer, model: ModelConfig, spellings: list[str]) -> Json | None:
    """What goes around a text, and a pair. An encoder's texts get the end token after them."""
    between: tuple[int, ...]
    last: tuple[int, ...] = ()
    frame = frame_for(model.family, tokenizer)
    if model.labels or model.family == "masked" or frame.last:
        before, between, after, last = frame.before, (frame.between,), frame.after, frame.last
    else:
        before = tokenizer.prefix if model.is_causal else ()
        after = (tokenizer.eos,) if model.encoder_layers else ()
        between = after + before
    if not between:
        return None

    def parts(ids: tuple[int, ...], type_id: int) -> list[tuple[str, int]]:
        return [(spellings[i], type_id) for i in ids]

    first, second = [*parts(before, 0), ("A", 0)], int(not model.is_causal)
    return template(
        [*first, *parts(after, 0), *parts(last, 2)],
        [*first, *parts(between, 0), ("B", second), *parts(after, second), *parts(last, 2)],
        {spellings[i]: i for i in before + between + after + last},
    )
