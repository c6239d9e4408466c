"""Where Transformers' `AutoTokenizer` follows tokenizer_config.json, and not tokenizer.json."""

from lm.tokenizer.bytelevel import (
    BYTE_LEVEL,
    QWEN_PATTERN,
    STEPS,
    added_token,
    is_byte_level,
    steps_of,
)
from lm.tokenizer.contents import algorithm_of
from lm.tokenizer.equivalents import BERT_OPTIONS
from lm.tokenizer.metadata import spelling_of
from lm.upgrades import Json

# What an export needs of the settings, to be read as the original was.
ADDED_KEYS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
CLASS_KEYS = ("tokenizer_class", "legacy", "add_prefix_space", *BERT_OPTIONS.values())
_BYTE_LEVEL_CLASSES = ("gpt2", "gptneox", "roberta", "qwen")


def class_steps(record: Json, settings: Json, class_name: str) -> Json:
    """The steps that the tokenizer's class builds for itself. Its name is in lower case."""
    algorithm = algorithm_of(record["model"])
    if algorithm == "wordpiece" and "bert" in class_name:
        return _bert(record, settings)
    if algorithm == "unigram" and class_name.startswith("xlnet"):
        return _xlnet(record, settings)
    if algorithm != "bpe":
        return {}
    if class_name.startswith("llamatokenizer") and not is_byte_level(record):
        return _llama(settings)
    # Without this option we follow the file, which for SmolLM2 has a step that GPT-2's class lacks.
    if settings.get("add_prefix_space") and class_name.startswith(_BYTE_LEVEL_CLASSES):
        *first, last = STEPS[QWEN_PATTERN] if class_name.startswith("qwen") else [BYTE_LEVEL]
        steps = [*first, last | {"add_prefix_space": True}]
        return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    return {}


def added_tokens(record: Json, settings: Json) -> list[Json]:
    """The file's, with the flags that the settings give them, and those that only they list."""
    tokens = {token["content"]: token for token in record["added_tokens"]}
    listed = settings.get("added_tokens_decoder") or {}
    for i in sorted(listed, key=int):
        spelling = listed[i]["content"]
        token = tokens.get(spelling) or added_token(int(i), spelling, special=False)
        tokens[spelling] = token | {key: listed[i][key] for key in token.keys() & listed[i]}
    return list(tokens.values())


def _bert(record: Json, settings: Json) -> Json:
    normalizer = {"lowercase": True, "strip_accents": None, "handle_chinese_chars": True}
    for ours, theirs in BERT_OPTIONS.items():
        in_file = (record.get("normalizer") or {}).get(ours, normalizer[ours])
        normalizer[ours] = settings.get(theirs, in_file)
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True} | normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _llama(settings: Json) -> Json:
    """Older files put a space before every stretch of text, even one that starts with a space."""
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": spaces}


def _xlnet(record: Json, settings: Json) -> Json:
    steps: list[Json] = [
        {"type": "Replace", "pattern": {"String": quote}, "content": '"'} for quote in ("``", "''")
    ]
    steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if settings.get("do_lower_case"):
        steps.append({"type": "Lowercase"})
    steps += [step for step in steps_of(record.get("normalizer")) if step["type"] == "Precompiled"]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    split = [{"type": "WhitespaceSplit"}, spaces]
    sep = spelling_of(settings["sep_token"]) or ""
    cls = spelling_of(settings["cls_token"]) or ""
    ids = {spelling: i for i, (spelling, _) in enumerate(record["model"]["vocab"])}
    ids |= {token["content"]: token["id"] for token in record["added_tokens"]}
    single = [("A", 0), (sep, 0), (cls, 2)]
    pair = [("A", 0), (sep, 0), ("B", 1), (sep, 1), (cls, 2)]
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": split},
        "decoder": spaces,
        "post_processor": post_processor(single, pair, ids),
    }


def post_processor(single: list[tuple[str, int]], pair: list[tuple[str, int]], ids: Json) -> Json:
    """Each part is the text A or B or a token's spelling, with its token type."""

    def parts(pieces: list[tuple[str, int]]) -> list[Json]:
        return [
            {"Sequence" if name in ("A", "B") else "SpecialToken": {"id": name, "type_id": type_id}}
            for name, type_id in pieces
        ]

    special = [name for name, _ in single + pair if name not in ("A", "B")]
    return {
        "type": "TemplateProcessing",
        "single": parts(single),
        "pair": parts(pair),
        "special_tokens": {s: {"id": s, "ids": [ids[s]], "tokens": [s]} for s in special},
    }
