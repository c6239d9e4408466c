"""Writing a tokenizer in Hugging Face's format."""

from pathlib import Path
from typing import Any

from lm.files import write_json, write_text
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.huggingface import GPT2_PATTERN, STEPS, spell
from lm.tokenizer.metadata import TEMPLATE_FILE


def write_huggingface_tokenizer(
    tokenizer: BpeTokenizer, folder: Path, context: int, for_encoder: bool = False
) -> None:
    """An encoder's texts get the end token after them."""
    around = tokenizer.prefix, (tokenizer.eos,) * for_encoder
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
    unchanged = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    record = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": spellings[i], "special": i not in tokenizer.metadata.not_special}
            | unchanged
            for i in sorted({tokenizer.end_of_text, *tokenizer.added})
        ],
        "normalizer": tokenizer.normalizer and {"type": tokenizer.normalizer},
        "pre_tokenizer": None if is_char else {"type": "Sequence", "pretokenizers": steps},
        "post_processor": _template(*around, spellings) if any(around) else None,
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
    write_json(folder / "tokenizer.json", record)
    settings = {
        # Without this class, AutoTokenizer would replace our splitting with the model type's own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{name: spellings[i] for name, i in named_tokens(tokenizer).items()},
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings)
    if tokenizer.chat_template:
        write_text(folder / TEMPLATE_FILE, tokenizer.chat_template)


def named_tokens(tokenizer: BpeTokenizer) -> dict[str, int]:
    """An import keeps its own names, which its chat template may read."""
    end = tokenizer.end_of_text
    named = tokenizer.metadata.named or {"bos_token": (*tokenizer.prefix, end)[0]}
    return {"eos_token": end, "pad_token": end, **named}


def _template(
    prefix: tuple[int, ...], suffix: tuple[int, ...], spellings: list[str]
) -> dict[str, Any]:
    before, after = (
        [{"SpecialToken": {"id": spellings[i], "type_id": 0}} for i in ids]
        for ids in (prefix, suffix)
    )
    first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
    named = {
        spellings[i]: {"id": spellings[i], "ids": [i], "tokens": [spellings[i]]}
        for i in prefix + suffix
    }
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": named,
    }
