"""Writing a tokenizer in Hugging Face's format."""

import json
from pathlib import Path
from typing import Any

from lm.config.model import ModelConfig
from lm.files import write_json, write_text
from lm.tokenizer.base import MASK, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.framing import frame_for
from lm.tokenizer.huggingface import GPT2_PATTERN, STEPS, spell
from lm.tokenizer.metadata import TEMPLATE_FILE
from lm.tokenizer.wordpiece import OPTIONS, WordPieceTokenizer

_AS_IT_IS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def write_huggingface_tokenizer(tokenizer: Tokenizer, folder: Path, model: ModelConfig) -> None:
    settings: dict[str, Any] = {
        # Without this class, AutoTokenizer would replace our splitting with the model type's own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.longest_text,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(tokenizer, WordPieceTokenizer):
        record, spellings = json.loads(tokenizer.backend.to_str()), [*tokenizer.definition.tokens]
        settings |= {name: getattr(tokenizer.definition, ours) for ours, name in OPTIONS.items()}
        if model.family == "masked":
            settings["tokenizer_class"] = "BertTokenizer"
    else:
        assert isinstance(tokenizer, BpeTokenizer)
        record, spellings = _bpe_record(tokenizer)
    settings |= {name: spellings[i] for name, i in named_tokens(tokenizer).items()}
    if model.family == "masked" and tokenizer.mask_id == len(spellings) < (model.vocab_size or 0):
        mask = {"id": len(spellings), "content": MASK, "special": True} | _AS_IT_IS
        record["added_tokens"].append(mask | {"lstrip": tokenizer.kind == "bpe"})
        settings["mask_token"] = MASK
    if not model.is_causal:
        settings["model_input_names"].insert(1, "token_type_ids")
    if model.family == "permutation":  # Its classifier reads the last position.
        settings["padding_side"] = "left"
    record["post_processor"] = _template(tokenizer, model, spellings)
    write_json(folder / "tokenizer.json", record)
    write_json(folder / "tokenizer_config.json", settings)
    if tokenizer.chat_template:
        write_text(folder / TEMPLATE_FILE, tokenizer.chat_template)


def _bpe_record(tokenizer: BpeTokenizer) -> tuple[dict[str, Any], list[str]]:
    is_char = tokenizer.kind == "char"
    spellings = [
        token.decode() if is_char or i in tokenizer.special else spell(token)
        for i, token in enumerate(tokenizer.tokens)
    ]
    ordinary = dict.fromkeys(s for i, s in enumerate(spellings) if i not in tokenizer.special)
    # tiktoken joins any two neighbours that spell a token, so every such pair is a merge.
    cuts = ([s[:n], s[n:]] for s in ordinary for n in range(1, len(s)))
    steps = STEPS[GPT2_PATTERN if tokenizer.kind != "bpe" else tokenizer.pattern]
    steps = [
        step | {"trim_offsets": False} if step["type"] == "ByteLevel" else step for step in steps
    ]
    record = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": spellings[i], "special": i not in tokenizer.metadata.not_special}
            | _AS_IT_IS
            for i in sorted({tokenizer.end_of_text, *tokenizer.added})
        ],
        "normalizer": tokenizer.normalizer and {"type": tokenizer.normalizer},
        "pre_tokenizer": None if is_char else {"type": "Sequence", "pretokenizers": steps},
        "decoder": {"type": "Fuse"} if is_char else steps[-1],
        "model": {
            "type": "BPE",
            # With an unknown-token that is not in the vocabulary, it fails and drops nothing.
            "unk_token": "[a character that this model never saw]" if is_char else None,
            "ignore_merges": tokenizer.special <= {tokenizer.end_of_text, *tokenizer.added},
            "vocab": {spelling: i for i, spelling in enumerate(spellings)},
            "merges": [pair for pair in cuts if pair[0] in ordinary and pair[1] in ordinary],
        },
    }
    return record, spellings


def named_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """An import keeps its own names, which its chat template may read."""
    end = tokenizer.end_of_text
    if isinstance(tokenizer, WordPieceTokenizer):
        return dict(tokenizer.metadata.named)
    named = tokenizer.metadata.named or {"bos_token": (*tokenizer.prefix, end)[0]}
    return {"eos_token": end, "pad_token": end, **named}


def _template(
    tokenizer: Tokenizer, model: ModelConfig, spellings: list[str]
) -> dict[str, Any] | None:
    """What goes around a text, and a pair. An encoder's texts get the end token after them."""
    between: tuple[int, ...]
    if model.labels or model.family == "masked":
        frame = frame_for(model.family, tokenizer)
        before, between, after = frame.before, (frame.between,), frame.after
    else:
        before = tokenizer.prefix if model.is_causal else ()
        after = (tokenizer.eos,) * (model.encoder_layers > 0)
        between = after + before
    if not between:
        return None

    def parts(text: str, type_id: int, *sides: tuple[int, ...]) -> list[dict[str, Any]]:
        left, right = (
            [{"SpecialToken": {"id": spellings[i], "type_id": type_id}} for i in ids]
            for ids in sides
        )
        return [*left, {"Sequence": {"id": text, "type_id": type_id}}, *right]

    return {
        "type": "TemplateProcessing",
        "single": parts("A", 0, before, after),
        "pair": parts("A", 0, before, between) + parts("B", int(not model.is_causal), (), after),
        "special_tokens": {
            spellings[i]: {"id": spellings[i], "ids": [i], "tokens": [spellings[i]]}
            for i in before + between + after
        },
    }
