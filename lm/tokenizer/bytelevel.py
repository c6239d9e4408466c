"""How Hugging Face's files write a byte-level BPE: its bytes, and its way to split words."""

from collections.abc import Mapping
from typing import Any

from lm.upgrades import Json

# How text is split into words before merging. tiktoken takes one expression, where Hugging Face
# takes a list of steps, so each list that we know is paired with the expression that equals it.
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
DIGITS_APART = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "use_regex": True,
    "trim_offsets": False,
}
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}
STEPS: dict[str, list[Json]] = {
    GPT2_PATTERN: [BYTE_LEVEL],
    DIGITS_APART: [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
    **{
        pattern: [_SPLIT | {"pattern": {"Regex": pattern}}, BYTE_LEVEL | {"use_regex": False}]
        for pattern in (QWEN_PATTERN, LLAMA_PATTERN)
    },
}
# An added token's ways to match more, or less, than its spelling.
MATCHING = ("lstrip", "rstrip", "single_word")

# Vocabulary files spell each byte as a visible character: itself if it is one, else U+0100 and up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_SPELLING = {b: b for b in _VISIBLE} | {b: 256 + n for n, b in enumerate(_HIDDEN)}
_UNSPELLING = {spelled: byte for byte, spelled in _SPELLING.items()}
ALPHABET = frozenset(map(chr, _UNSPELLING))


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELLING)


def unspell(spelling: str) -> bytes:
    """As in `tokenizers`, a spelling with any other character stands for itself."""
    if not ALPHABET.issuperset(spelling):
        return spelling.encode()
    return spelling.translate(_UNSPELLING).encode("latin-1")


def added_token(token: int, spelling: str, special: bool) -> Json:
    flags = dict.fromkeys((*MATCHING, "normalized"), False)
    return {"id": token, "content": spelling, "special": special} | flags


def steps_of(step: Json | None) -> list[Json]:
    """Of a normaliser, a pre-tokenizer or a decoder, with any sequences opened."""
    if step and step["type"] == "Sequence":
        [parts] = (value for value in step.values() if isinstance(value, list))
        return [inner for part in parts for inner in steps_of(part)]
    return [step] if step else []


def is_byte_level(record: Mapping[str, Any]) -> bool:
    steps = steps_of(record.get("normalizer")) + steps_of(record.get("pre_tokenizer"))
    return any(step["type"] == "ByteLevel" for step in steps)


def pattern_of(record: Mapping[str, Any]) -> str | None:
    """The expression that splits text as a tokenizer.json does, if we know one."""
    steps = [
        BYTE_LEVEL | step | {"trim_offsets": False} if step["type"] == "ByteLevel" else step
        for step in steps_of(record.get("pre_tokenizer"))
    ]
    return next((pattern for pattern, known in STEPS.items() if steps == known), None)


def merges_of(model: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
    return [(pair[0], pair[1]) for pair in pairs]


def unreached(model: Mapping[str, Any], spellings: list[str]) -> dict[str, int]:
    """The tokens that a BPE's merges stop short of, and the number of parts that each is left in.

    Wherever a token is formed, its parts merge as they would alone. So if none is left in two
    parts, joining any neighbours that spell a token, as tiktoken does, equals the list of merges.
    """
    from tokenizers.models import BPE

    bpe = BPE(model["vocab"], merges_of(model))
    return {s: parts for s in spellings if (parts := len(bpe.tokenize(s))) > 1}
