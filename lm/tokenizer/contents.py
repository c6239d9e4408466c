"""What a tokenizer.json holds: its algorithm, its tokens, and the ids that go around a text."""

import json
from typing import Any, NamedTuple

from lm.errors import UserError
from lm.upgrades import Json

_LARGEST_GAP = 65_536  # of ids with no token
_TEXT_ID = 2**31  # It stands for a text, since no token has it.


class Surround(NamedTuple):
    """The ids that go before a text, between the two of a pair, and after a text."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


def open_backend(record: Json) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(json.dumps(record))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        raise UserError(f"The tokenizer is damaged: {error!s:.200}.") from None


def algorithm_of(model: Json) -> str:
    """Older files do not name their model's type."""
    if isinstance(model["vocab"], list):
        return "unigram"
    if "merges" in model:
        return "bpe"
    return "wordpiece" if "max_input_chars_per_word" in model else "wordlevel"


def spellings_in(record: Json) -> list[str]:
    """Of each id. One that has no token gets a placeholder, which no text gives."""
    vocabulary = record["model"]["vocab"]
    added = {token["content"]: token["id"] for token in record["added_tokens"]}
    if isinstance(vocabulary, list):
        beyond = [s for s in sorted(added, key=added.__getitem__) if added[s] >= len(vocabulary)]
        return [spelling for spelling, _ in vocabulary] + beyond
    vocabulary = without_gaps(vocabulary | added)
    return sorted(vocabulary, key=vocabulary.__getitem__)


def surround_of(post_processor: Json | None) -> Surround:
    """Found by running the post-processor on texts of one token."""
    if post_processor is None:
        return Surround()
    model = {"type": "WordLevel", "vocab": {"a": _TEXT_ID}, "unk_token": "a"}
    backend = open_backend({"model": model, "post_processor": post_processor})
    single = backend.encode("a").ids
    if single.count(_TEXT_ID) != 1:
        raise UserError("The tokenizer's post_processor repeats a text, or leaves it out.")
    place = single.index(_TEXT_ID)
    pair = backend.encode("a", "a").ids
    places = [n for n, token in enumerate(pair) if token == _TEXT_ID]
    between = pair[places[0] + 1 : places[-1]] if places else []
    return Surround(tuple(single[:place]), tuple(between), tuple(single[place + 1 :]))


def without_gaps(vocabulary: dict[str, int]) -> dict[str, int]:
    ids = set(vocabulary.values())
    if len(ids) < len(vocabulary):
        raise UserError("The tokenizer gives one id to two tokens.")
    if not ids or min(ids) < 0 or max(ids) > len(ids) + _LARGEST_GAP:
        raise UserError("The tokenizer's ids are missing, negative, or far apart.")
    return vocabulary | {f"<|unused id {i}|>": i for i in range(max(ids)) if i not in ids}
