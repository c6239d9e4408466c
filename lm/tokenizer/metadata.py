"""Reading what a Hugging Face folder says of its tokens: which end a text, and how to chat."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.files import read_json
from lm.tokenizer.base import END_OF_TEXT, SEPARATORS, Metadata
from lm.tokenizer.equivalents import BERT_TOKENS

TEMPLATE_FILE = "chat_template.jinja"
# The files beside a vocabulary that lm reads, if they are there.
SIDE_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE),
    *("config.json", "generation_config.json"),
)
_LISTS = ("additional_special_tokens", "extra_special_tokens")
# The tokens that Transformers' classes name, where the files do not.
_BRACKETS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_CLASS_DEFAULTS = {
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "qwen": dict.fromkeys(("eos_token", "pad_token", "unk_token"), END_OF_TEXT),
    "llamatokenizer": _BRACKETS,
    "xlnet": _BRACKETS | {f"{name}_token": f"<{name}>" for name in ("sep", "pad", "cls", "mask")},
}


def read_table(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is absent."""
    table = read_json(path) if path.exists() else {}
    if not isinstance(table, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return table


def read_settings(folder: Path, algorithm: str = "bpe") -> dict[str, Any]:
    settings = read_table(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # Older folders name their tokens in another file.
        named = read_table(folder / "special_tokens_map.json")
        settings |= {key: value for key, value in named.items() if value}
    if algorithm == "wordpiece":
        return BERT_TOKENS | {key: value for key, value in settings.items() if value is not None}
    named_class = tokenizer_class(folder)
    for start, defaults in _CLASS_DEFAULTS.items():
        if named_class.startswith(start):
            return defaults | settings
    return settings


def tokenizer_class(folder: Path) -> str:
    """The tokenizer's class in lower case, or else the model's type, which then decides it."""
    named = read_table(folder / "tokenizer_config.json").get("tokenizer_class")
    return str(named or read_table(folder / "config.json").get("model_type") or "gpt2").lower()


def spelling_of(token: object) -> str | None:
    """Settings give a token as its text, or as a table with that in `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def declared_ends(folder: Path, vocab_size: int) -> list[int]:
    """Ids beyond the vocabulary are a config class's default, which no model can give."""
    ends = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        value = read_table(path).get("eos_token_id")
        if value is None:
            continue
        ids = value if isinstance(value, list) else [value]
        if any(type(i) is not int for i in ids):
            raise UserError(f"{path} has eos_token_id = {value!r:.60}. It takes an id, or a list.")
        ends += [i for i in ids if 0 <= i < vocab_size]
    return ends


def read_metadata(
    folder: Path, settings: Mapping[str, Any], ids: Mapping[str, int], not_special: set[str]
) -> Metadata:
    """`ids` is the vocabulary, and `not_special` the added tokens that it does not flag."""
    settings = dict(settings)
    listed: list[object] = []
    for key in _LISTS:
        if isinstance(tokens := settings.get(key), dict):
            settings |= tokens
        else:
            listed += tokens or []
    spellings = {key: spelling_of(v) for key, v in settings.items() if key.endswith("_token")}
    named = {key: ids[s] for key, s in spellings.items() if s is not None and s in ids}

    ends = declared_ends(folder, max(ids.values()) + 1)
    if (eos := named.get("eos_token")) is not None:
        is_main = eos in ends and spellings["eos_token"] not in SEPARATORS
        ends = [eos, *ends] if is_main else [*ends, eos]
    plain = not_special - {*spellings.values(), *map(spelling_of, listed), END_OF_TEXT}
    return Metadata(
        ends=tuple(dict.fromkeys(ends)),
        named=named,
        not_special=frozenset(ids[spelling] for spelling in plain),
        chat_template=_chat_template(folder, settings.get("chat_template")),
    )


def _chat_template(folder: Path, setting: object) -> str | None:
    if (path := folder / TEMPLATE_FILE).exists():
        try:
            return path.read_text("utf-8") or None
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8.") from None
    if isinstance(setting, list):  # Those with other names are for tools and retrieval.
        setting = {entry["name"]: entry["template"] for entry in setting}
    jinja = setting.get("default") if isinstance(setting, dict) else setting
    if not isinstance(jinja, str | None):
        raise UserError(f"The chat_template in {folder / 'tokenizer_config.json'} is not text.")
    return jinja or None
