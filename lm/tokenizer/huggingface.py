"""Reading the tokenizer in a Hugging Face folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

from lm.errors import UserError
from lm.files import read_json
from lm.tokenizer import overrules
from lm.tokenizer.base import END_OF_TEXT, SEPARATORS, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer, byte_tokenizer, character_tokenizer, with_end_of_text
from lm.tokenizer.bytelevel import (
    BYTE_LEVEL,
    GPT2_PATTERN,
    QWEN_PATTERN,
    STEPS,
    added_token,
    unspell,
)
from lm.tokenizer.contents import algorithm_of, open_backend, spellings_in, surround_of
from lm.tokenizer.imported import ImportedTokenizer
from lm.tokenizer.metadata import (
    declared_ends,
    read_metadata,
    read_settings,
    read_table,
    spelling_of,
    tokenizer_class,
)
from lm.tokenizer.model_types import KnownTokens, model_type_named
from lm.tokenizer.turns import with_turn_tokens, without_turn_tokens
from lm.upgrades import Json

SENTENCEPIECE_FILES = ("tokenizer.model", "source.spm", "spiece.model")
_CLASS_OF_TYPE = {"bert": "BertTokenizer", "xlnet": "XLNetTokenizer"}


class NoTokenizer(UserError):
    """A folder that has no tokenizer's files at all."""


def read_gpt2_tokenizer(folder: Path) -> Tokenizer:
    """Its ids follow its merges, so tiktoken needs only the vocabulary."""
    ids = read_json(folder / "vocab.json")
    tokens = [unspell(spelling) for spelling in sorted(ids, key=ids.__getitem__)[:-1]]
    metadata = read_metadata(folder, read_settings(folder), ids, set())
    return replace(with_end_of_text("bpe", GPT2_PATTERN, tokens), metadata=metadata)


def read_huggingface_tokenizer(folder: Path) -> Tokenizer:
    """From tokenizer.json, or else GPT-2's vocab.json and merges.txt, or BERT's vocab.txt."""
    try:
        return _read(folder)
    except UserError as error:
        if str(folder) in str(error):
            raise
        raise UserError(f"{folder}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The tokenizer in {folder} is damaged ({error!r:.80}).") from None


def _read(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    model_type = model_type_named(read_table(folder / "config.json").get("model_type"))
    original = read_json(path) if path.exists() else _from_older_files(folder)
    file = path.read_bytes().decode("utf-8-sig") if path.exists() else json.dumps(original)
    record: Json = {"added_tokens": [], **original}
    settings = read_settings(folder, algorithm_of(record["model"]))

    class_name = model_type.building_class(tokenizer_class(folder))
    steps = overrules.class_steps(record, settings, class_name)
    record |= steps | {"added_tokens": overrules.added_tokens(record, settings)}
    backend = open_backend(record)  # It numbers the added tokens, whatever the file says.
    record["added_tokens"] = [
        token | {"id": backend.token_to_id(token["content"])} for token in record["added_tokens"]
    ]
    record["added_tokens"] = model_type.added_tokens(record, settings)
    spellings = spellings_in(record)
    ids = {spelling: i for i, spelling in enumerate(spellings)}
    not_special = {token["content"] for token in record["added_tokens"] if not token["special"]}
    metadata = read_metadata(folder, settings, ids, not_special)

    uses_separator = model_type.uses_separator(record)
    end = _end_of_text(record, ids, settings, uses_separator, folder)
    surround = surround_of(record.get("post_processor"))
    model_type.check_surround(record, surround, KnownTokens(metadata, end))
    if not all(0 <= i < len(spellings) for i in surround.before + surround.after):
        raise UserError("tokenizer.json's post_processor adds an id that is not among the tokens.")

    kept: tuple[str, ...] = overrules.ADDED_KEYS
    if steps:
        kept += overrules.CLASS_KEYS
        if class_name in _CLASS_OF_TYPE:  # The folder names none, so its model's type chose it.
            settings["tokenizer_class"] = _CLASS_OF_TYPE[class_name]
    tokenizer = ImportedTokenizer(
        file,
        changes={key: value for key, value in record.items() if value != original.get(key)},
        settings={key: settings[key] for key in kept if key in settings},
        end_of_text=end,
        prefix=() if uses_separator else surround.before,
        metadata=metadata,
    )
    return _as_our_own(tokenizer)


def _as_our_own(tokenizer: ImportedTokenizer) -> Tokenizer:
    """An export of our bytes or characters is those again."""
    record = tokenizer.record
    if tokenizer.kind != "bpe" or record["model"]["merges"]:
        return tokenizer
    plain = without_turn_tokens(tokenizer)
    is_bytes = bool(record.get("pre_tokenizer"))
    characters = tokenizer.spellings[: plain.vocab_size - 1]
    own = byte_tokenizer() if is_bytes else character_tokenizer(characters)
    if plain is not tokenizer:
        own = cast(BpeTokenizer, with_turn_tokens(own))
    if is_bytes:
        is_same = own.huggingface_record()["model"]["vocab"] == record["model"]["vocab"]
        is_same = is_same and tokenizer == replace(own, kind="bpe", pattern=GPT2_PATTERN)
    else:
        is_same = own.tokens == tuple(spelling.encode() for spelling in tokenizer.spellings)
        is_same = is_same and not (record.get("normalizer") or tokenizer.prefix)
    return replace(own, metadata=tokenizer.metadata) if is_same else tokenizer


def _from_older_files(folder: Path) -> Json:
    """These do not say how text is split, so the tokenizer's class decides."""
    settings = read_settings(folder)
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return _from_merges(folder, settings)
    if (folder / "vocab.txt").exists():
        return _from_word_list(folder, settings)
    if any((folder / name).exists() for name in SENTENCEPIECE_FILES):
        raise UserError(
            f"{folder} has only SentencePiece's own files, and lm reads a tokenizer.json. In "
            "Transformers, AutoTokenizer's save_pretrained writes one for most models."
        )
    raise NoTokenizer(f"{folder} has no tokenizer.json, and no vocab.json with merges.txt.")


def _from_merges(folder: Path, settings: Json) -> Json:
    class_name = tokenizer_class(folder)
    is_qwen = class_name.startswith("qwen")
    if settings.get("tokenizer_class") and not (is_qwen or "gpt2" in class_name):
        raise _unknown_class(folder, settings)
    lines = (folder / "merges.txt").read_text("utf-8-sig").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    added = _older_added_tokens(folder, settings)
    # With the added tokens in the vocabulary, `tokenizers` keeps any gap before them.
    ids = read_json(folder / "vocab.json") | {token["content"]: token["id"] for token in added}

    def asked_for(name: str) -> list[tuple[str, int]]:
        if not settings.get(f"add_{name}"):
            return []
        return [(spelling_of(settings.get(name)) or END_OF_TEXT, 0)]

    single = [*asked_for("bos_token"), ("A", 0), *asked_for("eos_token")]
    pair = [*single, *asked_for("bos_token"), ("B", 0), *asked_for("eos_token")]
    steps = STEPS[QWEN_PATTERN if is_qwen else GPT2_PATTERN]
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
        "normalizer": {"type": "NFC"} if is_qwen else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": BYTE_LEVEL,
        "added_tokens": added,
        "post_processor": overrules.post_processor(single, pair, ids),
    }


def _from_word_list(folder: Path, settings: Json) -> Json:
    named = str(settings.get("tokenizer_class") or "BertTokenizer")
    if not named.removesuffix("Fast").endswith("BertTokenizer"):
        raise _unknown_class(folder, settings)
    lines = (folder / "vocab.txt").read_text("utf-8-sig").removesuffix("\n").split("\n")
    record: Json = {
        "model": {
            "type": "WordPiece",
            "vocab": {spelling: i for i, spelling in enumerate(lines)},
            "unk_token": spelling_of(settings.get("unk_token")) or "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        }
    }
    record |= overrules.class_steps(record, settings, "bert")
    return record | {"added_tokens": _older_added_tokens(folder, settings)}


def _older_added_tokens(folder: Path, settings: Json) -> list[Json]:
    listed = [
        added_token(i, spelling, special=False) | {"normalized": True}
        for spelling, i in read_table(folder / "added_tokens.json").items()
    ]
    return overrules.added_tokens({"added_tokens": listed}, settings)


def _unknown_class(folder: Path, settings: Json) -> UserError:
    named = settings["tokenizer_class"]
    return UserError(f"{folder} has a {named}, which lm reads only from a tokenizer.json.")


def _end_of_text(
    record: Json, ids: Mapping[str, int], settings: Json, uses_separator: bool, folder: Path
) -> int:
    """What separates documents. A chat model's `eos_token` only ends a turn, so it comes late."""
    eos = spelling_of(settings.get("eos_token"))
    sep = spelling_of(settings.get("sep_token"))
    candidates = [*SEPARATORS, eos, sep if uses_separator else None]
    if algorithm_of(record["model"]) == "wordpiece":
        candidates.insert(0, sep)
    added = {token["id"] for token in record["added_tokens"]}
    found = [ids[s] for s in candidates if s is not None and s in ids]
    found += [end for end in declared_ends(folder, len(ids)) if end in added]
    if not found:
        raise UserError(
            f"The tokenizer in {folder} has no end-of-text token. Name one as eos_token in its "
            "tokenizer_config.json."
        )
    return found[0]
