"""Reading the tokenizer in a Hugging Face folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lm.errors import UserError
from lm.files import read_json
from lm.tokenizer import overrules
from lm.tokenizer.base import END_OF_TEXT, SEPARATORS, Metadata, Tokenizer
from lm.tokenizer.bpe import byte_tokenizer, character_tokenizer, with_end_of_text
from lm.tokenizer.bytelevel import (
    BYTE_LEVEL,
    GPT2_PATTERN,
    QWEN_PATTERN,
    STEPS,
    Json,
    added_token,
    unspell,
)
from lm.tokenizer.contents import around, kind_of, open_backend, spellings_in
from lm.tokenizer.imported import ImportedTokenizer
from lm.tokenizer.metadata import (
    declared_ends,
    family,
    read_metadata,
    read_settings,
    read_table,
    spelling_of,
)

SENTENCEPIECE_FILES = ("tokenizer.model", "source.spm", "spiece.model")
_TWO_SIDED = {"bert": "BertTokenizer", "xlnet": "XLNetTokenizer"}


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
    model_type = read_table(folder / "config.json").get("model_type")
    original = read_json(path) if path.exists() else _from_older_files(folder)
    file = path.read_bytes().decode("utf-8-sig") if path.exists() else json.dumps(original)
    record: Json = {"added_tokens": [], **original}
    settings = read_settings(folder, kind_of(record["model"]))

    steps = overrules.class_steps(record, settings, family(folder), model_type)
    record |= steps | {"added_tokens": overrules.added_tokens(record, settings)}
    backend = open_backend(record)  # It numbers the added tokens, whatever the file says.
    record["added_tokens"] = [
        token | {"id": backend.token_to_id(token["content"])} for token in record["added_tokens"]
    ]
    if model_type == "bert":
        record["added_tokens"] = _without_mask(record, settings)
    spellings = spellings_in(record)
    ids = {spelling: i for i, spelling in enumerate(spellings)}
    not_special = {token["content"] for token in record["added_tokens"] if not token["special"]}
    metadata = read_metadata(folder, settings, ids, not_special)

    is_two_sided = model_type in _TWO_SIDED or kind_of(record["model"]) == "wordpiece"
    end = _end_of_text(record, ids, settings, is_two_sided, folder)
    prefix = _checked_prefix(record, metadata, end, model_type, len(spellings))

    changes = {key: value for key, value in record.items() if value != original.get(key)}
    if steps and family(folder) in _TWO_SIDED:  # The model's type chose the class.
        settings["tokenizer_class"] = _TWO_SIDED[family(folder)]
    kept = overrules.ADDED_KEYS + (overrules.CLASS_KEYS if steps else ())
    tokenizer = ImportedTokenizer(
        file,
        changes,
        {key: settings[key] for key in kept if key in settings},
        end,
        () if is_two_sided else prefix,  # `framing.py` puts their tokens around a text.
        metadata,
    )
    return _as_our_own(tokenizer)


def _checked_prefix(
    record: Json, metadata: Metadata, end: int, model_type: object, size: int
) -> tuple[int, ...]:
    """The ids before a text. A file that frames texts otherwise than lm would is refused."""
    prefix, between, suffix = around(record.get("post_processor"))
    if model_type in _TWO_SIDED and kind_of(record["model"]) != "wordpiece":
        cls, sep = (metadata.named.get(name, end) for name in ("cls_token", "sep_token"))
        frames: list[tuple[tuple[int, ...], ...]] = [((cls,), (sep,), (sep,))]
        if model_type == "xlnet":
            frames = [((), (), ()), ((), (sep,), (sep,)), ((), (sep,), (sep, cls))]
        if (prefix, between, suffix) not in frames:
            raise UserError(f"tokenizer.json's post_processor is not that of a {model_type} model.")
    if model_type == "marian" and suffix != (*metadata.ends, end)[:1]:
        raise UserError(
            "tokenizer.json does not put the end token after a source, as a Marian model needs. "
            "Save the tokenizer with a post_processor that does."
        )
    if not all(0 <= i < size for i in prefix + suffix):
        raise UserError("tokenizer.json's post_processor adds an id that is not among the tokens.")
    return prefix


def _as_our_own(tokenizer: ImportedTokenizer) -> Tokenizer:
    """An export of our bytes or characters is those again."""
    record, spellings = tokenizer.record, tokenizer.spellings
    if tokenizer.kind != "bpe" or record["model"]["merges"]:
        return tokenizer
    if record.get("pre_tokenizer"):
        own = byte_tokenizer()
        is_same = own.huggingface_record()["model"]["vocab"] == record["model"]["vocab"]
        is_same = is_same and tokenizer == replace(own, kind="bpe", pattern=GPT2_PATTERN)
    else:
        own = character_tokenizer(spellings[:-1])
        is_same = own.tokens == tuple(spelling.encode() for spelling in spellings)
        is_same = is_same and not (record.get("normalizer") or tokenizer.prefix)
    return replace(own, metadata=tokenizer.metadata) if is_same else tokenizer


def _without_mask(record: Json, settings: Json) -> list[Json]:
    """A BERT's [MASK] that follows the whole vocabulary is the model's, as `mask_id` has it."""
    mask, last = spelling_of(settings.get("mask_token")), spellings_in(record)[-1]
    is_apart = mask == last and mask not in dict(record["model"]["vocab"])
    return [token for token in record["added_tokens"] if not is_apart or token["content"] != mask]


def _from_older_files(folder: Path) -> Json:
    """These do not say how text is split, so the tokenizer's class decides."""
    kind, settings = family(folder), read_settings(folder)
    named = str(settings.get("tokenizer_class") or "")
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        is_qwen = kind.startswith("qwen")
        is_known = not named or is_qwen or "gpt2" in kind
        lines = (folder / "merges.txt").read_text("utf-8-sig").splitlines()
        merges = [line for line in lines if line and not line.startswith("#version")]
        steps = STEPS[QWEN_PATTERN if is_qwen else GPT2_PATTERN]
        record: Json = {
            "model": {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges},
            "normalizer": {"type": "NFC"} if is_qwen else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": BYTE_LEVEL,
        }
    elif (folder / "vocab.txt").exists():
        is_known = not named or named.removesuffix("Fast").endswith("BertTokenizer")
        lines = (folder / "vocab.txt").read_text("utf-8-sig").removesuffix("\n").split("\n")
        model = {"type": "WordPiece", "vocab": {s: i for i, s in enumerate(lines)}}
        model["unk_token"] = spelling_of(settings.get("unk_token")) or "[UNK]"
        record = {"model": model}
        record["model"] |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        record |= overrules.class_steps(record, settings, "bert", "bert")
    elif any((folder / name).exists() for name in SENTENCEPIECE_FILES):
        raise UserError(
            f"{folder} has only SentencePiece's own files, and lm reads a tokenizer.json. In "
            "Transformers, AutoTokenizer's save_pretrained writes one for most models."
        )
    else:
        raise NoTokenizer(f"{folder} has no tokenizer.json, and no vocab.json with merges.txt.")
    if not is_known:
        raise UserError(f"{folder} has a {named}, which lm reads only from a tokenizer.json.")

    added = read_table(folder / "added_tokens.json")
    record["added_tokens"] = [
        added_token(i, s, special=False) | {"normalized": True} for s, i in added.items()
    ]
    record["added_tokens"] = overrules.added_tokens(record, settings)
    ids = record["model"]["vocab"] | {t["content"]: t["id"] for t in record["added_tokens"]}
    if "merges" in record["model"]:
        record["model"]["vocab"] = ids  # so that `tokenizers` keeps any gap before the added ones
        before, after = (
            [(spelling_of(settings.get(f"{name}_token")) or END_OF_TEXT, 0)]
            if settings.get(f"add_{name}_token")
            else []
            for name in ("bos", "eos")
        )
        single = [*before, ("A", 0), *after]
        pair = [*single, *before, ("B", 0), *after]
        record["post_processor"] = overrules.template(single, pair, ids)
    return record


def _end_of_text(
    record: Json, ids: Mapping[str, int], settings: Json, is_two_sided: bool, folder: Path
) -> int:
    """What separates documents. A chat model's `eos_token` only ends a turn, so it comes late."""
    eos, sep = (spelling_of(settings.get(name)) for name in ("eos_token", "sep_token"))
    candidates = [*SEPARATORS, eos, sep if is_two_sided else None]
    if kind_of(record["model"]) == "wordpiece":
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
