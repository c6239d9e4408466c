"""Recognising a tokenizer.json that is one of the two commonest kinds.

tiktoken runs a byte-level BPE five times as fast as `tokenizers` does. Both kinds also have a
fingerprint of what they do, and not of how their file is written, which stores and runs hold.
"""

from collections.abc import Mapping, Sequence
from typing import get_args

from lm.files import digest
from lm.tokenizer import bytelevel
from lm.tokenizer.bpe import BpeTokenizer, Normalizer
from lm.tokenizer.bytelevel import MATCHING, steps_of, unspell
from lm.upgrades import Json

BERT_TOKENS = {f"{n}_token": f"[{n.upper()}]" for n in ("unk", "cls", "sep", "pad", "mask")}
# The normaliser's options, and their names in tokenizer_config.json.
BERT_OPTIONS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}


def as_tiktoken(
    record: Json, spellings: Sequence[str], end: int, prefix: tuple[int, ...]
) -> BpeTokenizer | None:
    """One that gives the same ids for any text, or None if that cannot be shown."""
    model = record["model"]
    pattern = bytelevel.pattern_of(record)
    normalizers = [step["type"] for step in steps_of(record.get("normalizer"))]
    added = [token for token in record["added_tokens"] if token["id"] != end]
    if (
        pattern is None
        or "merges" not in model
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
        or len(normalizers) > 1
        or any(form not in get_args(Normalizer) for form in normalizers)
        or any(token.get(flag) for token in added for flag in MATCHING)
    ):
        return None
    vocabulary = model["vocab"]
    whole_words = model.get("ignore_merges")
    merged = dict.fromkeys(map("".join, bytelevel.merges_of(model)))
    order = [vocabulary[spelling] for spelling in merged]
    has_fallback = model.get("unk_token") or model.get("byte_fallback")
    if order != sorted(order) or (has_fallback and not vocabulary.keys() >= bytelevel.ALPHABET):
        return None

    special = {end, *(token["id"] for token in added)}
    for i in special:  # An added "é" has the id of the byte 0xE9, which other text needs too.
        is_ordinary = spellings[i] in merged or spellings[i] in bytelevel.ALPHABET
        if is_ordinary and (i == end or unspell(spellings[i]) != spellings[i].encode()):
            return None
    for i, s in enumerate(spellings):
        is_reached = len(s) == 1 or s in merged or (whole_words and s in vocabulary)
        if not (is_reached and bytelevel.ALPHABET.issuperset(s)):
            special.add(i)
    short = bytelevel.unreached(model, [s for i, s in enumerate(spellings) if i not in special])
    if 2 in short.values() or (short and not whole_words):
        return None
    return BpeTokenizer(
        "bpe",
        pattern,
        tuple(s.encode() if i in special else unspell(s) for i, s in enumerate(spellings)),
        end,
        frozenset(special),
        added=frozenset(token["id"] for token in added),
        normalizer=normalizers[0] if normalizers else None,
        prefix=prefix,
    )


def wordpiece_fingerprint(
    record: Json, spellings: Sequence[str], named: Mapping[str, int], special: frozenset[int]
) -> str | None:
    """None unless it splits text as BERT's does."""
    model = record["model"]
    normalizer = record.get("normalizer") or {}
    words = [token for token in record["added_tokens"] if token["id"] not in special]
    if (
        normalizer.get("type") != "BertNormalizer"
        or not normalizer.get("clean_text")
        or record.get("pre_tokenizer") != {"type": "BertPreTokenizer"}
        or model.get("continuing_subword_prefix") != "##"
        or model.get("max_input_chars_per_word") != 100
        or not named.keys() >= BERT_TOKENS.keys()
        or any(token["single_word"] or not token["normalized"] for token in words)
    ):
        return None
    definition = {
        "kind": "wordpiece",
        "tokens": spellings,
        "named": {name: named[name] for name in BERT_TOKENS},
        "special": sorted(special),
        "added": sorted(token["id"] for token in words),
    }
    return digest(definition | {name: normalizer.get(name) for name in BERT_OPTIONS})
