"""Reading tokenizers in Hugging Face's format: byte-level BPEs, WordPiece, our characters."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from lm.errors import UserError, log
from lm.files import read_json
from lm.tokenizer.base import END_OF_TEXT, SEPARATORS, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer, Normalizer, byte_tokenizer, character_tokenizer
from lm.tokenizer.metadata import (
    declared_ends,
    family,
    read_metadata,
    read_settings,
    read_table,
    spelling_of,
)
from lm.tokenizer.wordpiece import is_wordpiece, read_wordpiece

# How text is split into words before merging. tiktoken takes one expression, where Hugging Face
# takes a list of steps, so each supported list is paired with the expression that equals it.
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
DIGITS_APART = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?=\p{N})|\s+(?!\S)|\s+"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}
STEPS: dict[str, list[dict[str, Any]]] = {
    GPT2_PATTERN: [_BYTE_LEVEL],
    DIGITS_APART: [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
    **{
        pattern: [_SPLIT | {"pattern": {"Regex": pattern}}, _BYTE_LEVEL | {"use_regex": False}]
        for pattern in (QWEN_PATTERN, LLAMA_PATTERN)
    },
}
SENTENCEPIECE_FILES = ("tokenizer.model", "source.spm", "spiece.model")
_FRAME, _TWO_SIDED = ("cls", "sep"), ("bert", "xlnet")
_LARGEST_GAP = 65_536  # of ids with no token

# Vocabulary files spell each byte as a visible character: itself if it is one, else U+0100 and up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_SPELLING = {b: b for b in _VISIBLE} | {b: 256 + n for n, b in enumerate(_HIDDEN)}
_UNSPELLING = {spelled: byte for byte, spelled in _SPELLING.items()}


class NoTokenizer(UserError):
    """A folder that has no tokenizer's files at all."""


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELLING)


def unspell(spelling: str) -> bytes:
    return spelling.translate(_UNSPELLING).encode("latin-1")


def read_huggingface_tokenizer(folder: Path, *, check_merges: bool = True) -> Tokenizer:
    """From tokenizer.json, or else GPT-2's vocab.json and merges.txt, or BERT's vocab.txt."""
    path = folder / "tokenizer.json"
    try:
        record = read_json(path) if path.exists() else None
        if (path.exists() or not (folder / "merges.txt").exists()) and is_wordpiece(folder, record):
            return read_wordpiece(folder, record)
        record = _without_mask(record, folder) if path.exists() else _from_two_files(folder)
        tokenizer = _from_record(record, path)
        if check_merges and not record["model"].get("ignore_merges"):
            _check_merges(record["model"], folder)
        added = record.get("added_tokens", [])
        ids = record["model"]["vocab"] | {token["content"]: token["id"] for token in added}
        not_special = {token["content"] for token in added if not token.get("special")}
        metadata = read_metadata(folder, ids, not_special)
        for token in added:  # Only a chat template can write end-of-text, so its flags may be idle.
            is_used = token["id"] != tokenizer.end_of_text or metadata.chat_template
            for key in ("lstrip", "rstrip", "single_word"):
                if is_used and token.get(key):
                    raise UserError(
                        f"In {folder}, the added token {token['content']!r} sets {key}, which lm "
                        "does not implement."
                    )
        return replace(tokenizer, metadata=metadata)
    except (AttributeError, LookupError, TypeError, UnicodeError) as error:
        raise UserError(f"The tokenizer in {folder} is damaged ({error!r:.80}).") from None


def _model_type(folder: Path) -> object:
    return read_table(folder / "config.json").get("model_type")


def _without_mask(record: Any, folder: Path) -> Any:
    """A BERT's [MASK] that follows the whole vocabulary is the model's, as `mask_id` has it."""
    added, mask = record.get("added_tokens", []), read_settings(folder).get("mask_token")
    others = [token for token in added if token["content"] != spelling_of(mask)]
    if _model_type(folder) != "bert" or others == added:
        return record
    last = max([*record["model"]["vocab"].values(), *(token["id"] for token in others)])
    if max(token["id"] for token in added) == last + 1:
        return record | {"added_tokens": others}
    return record


def _pairs(model: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
    return [(pair[0], pair[1]) for pair in pairs]


def _check_merges(model: Mapping[str, Any], folder: Path) -> None:
    """tiktoken joins any pair that spells a token. That is the same if merges reach each token."""
    from tokenizers.models import BPE

    pairs = _pairs(model)
    if not {part for pair in pairs for part in pair} <= model["vocab"].keys():
        raise KeyError("a merge has a part that is no token")
    bpe = BPE(model["vocab"], pairs)
    for spelling in map("".join, pairs):
        if len(bpe.tokenize(spelling)) != 1:
            raise UserError(f"The merges in {folder} never give {spelling!r}, and tiktoken would.")


def _from_two_files(folder: Path) -> dict[str, Any]:
    if any((folder / name).exists() for name in SENTENCEPIECE_FILES):
        raise UserError(
            f"{folder} has a SentencePiece tokenizer. lm reads only byte-level BPEs and WordPiece."
        )
    if not (folder / "vocab.json").exists() or not (folder / "merges.txt").exists():
        raise NoTokenizer(f"{folder} has no tokenizer.json, and no vocab.json with merges.txt.")
    kind = family(folder)  # These files do not say how text is split.
    is_qwen = kind.startswith("qwen")
    if (named := read_settings(folder).get("tokenizer_class")) and not (is_qwen or "gpt2" in kind):
        raise UserError(f"{folder} has a {named}, which lm reads only from a tokenizer.json.")
    lines = (folder / "merges.txt").read_text("utf-8-sig").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    vocabulary = read_json(folder / "vocab.json")

    described = read_settings(folder).get("added_tokens_decoder") or {}
    added = {
        s: {"content": s, "id": i} for s, i in read_table(folder / "added_tokens.json").items()
    }
    for i, token in described.items():
        if (s := token["content"]) in added:  # Its flags for white space have never been applied.
            added[s]["special"] = token.get("special")
        elif is_qwen or (s not in vocabulary and END_OF_TEXT not in vocabulary | added):
            added[s] = token | {"id": int(i)}
    steps = STEPS[QWEN_PATTERN if is_qwen else GPT2_PATTERN]
    return {
        "model": {"vocab": vocabulary, "merges": merges},
        "normalizer": {"type": "NFC"} if is_qwen else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "added_tokens": list(added.values()),
    }


def _fill_gaps(vocabulary: Mapping[str, int], folder: Path) -> dict[str, int]:
    """A placeholder for each id that has no token. No text gives one."""
    ids = set(vocabulary.values())
    if len(ids) < len(vocabulary):
        raise UserError(f"The tokenizer in {folder} gives one id to two tokens.")
    if not ids or min(ids) < 0 or max(ids) > len(ids) + _LARGEST_GAP:
        raise UserError(f"The ids in {folder} are missing, negative, or far apart.")
    return {f"<|unused id {i}|>": i for i in range(max(ids)) if i not in ids}


def _from_record(record: Mapping[str, Any], path: Path) -> BpeTokenizer:
    def refuse(what: str, value: object) -> UserError:
        return UserError(
            f"{path} has {what} = {json.dumps(value):.200}. lm reads only byte-level BPEs that "
            "split text as GPT-2's, SmolLM's, Llama 3's or Qwen's do."
        )

    model, settings = record["model"], read_settings(path.parent)
    if model.get("byte_fallback"):
        raise refuse("a SentencePiece model, with byte_fallback", True)
    if model.get("type", "BPE") != "BPE":
        raise refuse("model.type", model["type"])
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise refuse(f"model.{key}", model[key])
    added = {token["content"]: token["id"] for token in record.get("added_tokens", [])}
    vocabulary = model["vocab"] | added
    unused = _fill_gaps(vocabulary, path.parent)
    vocabulary |= unused
    spellings = sorted(vocabulary, key=vocabulary.__getitem__)

    normalizers = [step["type"] for step in _flat(record.get("normalizer"), "normalizers")]
    if len(normalizers) > 1 or not set(normalizers) <= set(get_args(Normalizer)):
        raise refuse("normalizer", record["normalizer"])
    steps = [_essentials(step) for step in _flat(record.get("pre_tokenizer"), "pretokenizers")]
    kind = _model_type(path.parent)
    ends = tuple(declared_ends(path.parent, len(spellings))[:1]) if kind == "marian" else ()
    prefix, suffix = _around(record.get("post_processor")) or ((), None)
    if kind in _TWO_SIDED:  # `framing.py` puts these around a text.
        end = vocabulary[_end_of_text(vocabulary, added, path.parent)]
        cls, sep = (vocabulary.get(spelling_of(settings.get(f"{n}_token")), end) for n in _FRAME)
        if (prefix, suffix) == ((cls,) * (kind == "bert"), (sep,)):
            prefix = suffix = ()
        elif prefix or kind == "bert":
            raise refuse("post_processor", record.get("post_processor"))
    if suffix not in ((), ends):
        raise refuse("post_processor", record["post_processor"])
    if suffix != ends:
        log.warning("Warning: %s puts no end token after a source. lm does, as Marian needs.", path)
    # Beside a tokenizer.json, Transformers passes over add_bos_token and add_eos_token.
    for key in ("add_prefix_space", *([] if path.exists() else ["add_eos_token"])):
        if settings.get(key):
            beside = path.with_name("tokenizer_config.json")
            raise UserError(f"{beside} sets {key}, which lm does not implement.")
    if settings.get("add_bos_token") and not path.exists():
        prefix = (vocabulary[spelling_of(settings.get("bos_token")) or END_OF_TEXT],)
    if not (steps or model["merges"] or normalizers or prefix):
        characters = character_tokenizer(spellings[:-1])
        if characters.tokens == tuple(spelling.encode() for spelling in spellings):
            return characters
    pattern = next((pattern for pattern, known in STEPS.items() if steps == known), None)
    if pattern is None:
        raise refuse("pre_tokenizer", record.get("pre_tokenizer"))

    merged = dict.fromkeys(map("".join, _pairs(model)))
    order = [vocabulary[spelling] for spelling in merged]
    if order != sorted(order):
        raise UserError(f"The ids in {path.parent} do not follow its merges, which tiktoken needs.")
    end = _end_of_text(vocabulary, added, path.parent)
    whole_words = model.get("ignore_merges")
    special = {end, *added, *unused} | {
        s for s in vocabulary if len(s) > 1 and not (whole_words or s in merged)
    }
    tokens = tuple(s.encode() if s in special else unspell(s) for s in spellings)
    if tokens == byte_tokenizer().tokens and not (normalizers or prefix):
        return byte_tokenizer()
    return BpeTokenizer(
        "bpe",
        pattern,
        tokens,
        vocabulary[end],
        special=frozenset(vocabulary[spelling] for spelling in special),
        added=frozenset(added.values()) - {vocabulary[end]},
        normalizer=normalizers[0] if normalizers else None,
        prefix=prefix,
    )


def _flat(step: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        return [inner for part in step[key] for inner in _flat(part, key)]
    return [step] if step else []


def _essentials(step: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"use_regex": True} if step["type"] == "ByteLevel" else {}
    return defaults | {key: value for key, value in step.items() if key != "trim_offsets"}


def _around(post_processor: Mapping[str, Any] | None) -> tuple[tuple[int, ...], ...] | None:
    """The ids that go before each text and after it, or None if it does anything more than that."""
    sides: tuple[list[int], list[int]] = [], []
    for step in _flat(post_processor, "processors"):
        if step["type"] == "TemplateProcessing":
            texts = [n for n, part in enumerate(step["single"]) if "Sequence" in part]
            if len(texts) != 1:
                return None
            for n, part in enumerate(step["single"]):
                if n != texts[0]:
                    ids = step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
                    sides[n > texts[0]].extend(ids)
        elif step["type"] != "ByteLevel":
            return None
    return tuple(map(tuple, sides))


def _end_of_text(vocabulary: Mapping[str, int], added: Mapping[str, int], folder: Path) -> str:
    """What separates documents. A chat model's `eos_token` only ends a turn, so it comes last."""
    keys = ["eos_token", *["sep_token"] * (_model_type(folder) in _TWO_SIDED)]
    for spelling in (*SEPARATORS, *(spelling_of(read_settings(folder).get(key)) for key in keys)):
        if spelling in vocabulary:
            return str(spelling)
    spellings = {i: spelling for spelling, i in added.items()}
    for end in declared_ends(folder, len(vocabulary)):
        if end in spellings:
            return spellings[end]
    raise UserError(f"The tokenizer in {folder} has no end-of-text token, and names no eos_token.")
