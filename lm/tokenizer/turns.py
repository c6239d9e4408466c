"""The special tokens that a pretrained model gains for the turns of a conversation."""

import json
from dataclasses import replace

from lm.tokenizer.base import SEPARATORS, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.bytelevel import added_token
from lm.tokenizer.imported import ImportedTokenizer
from lm.upgrades import Json

END_OF_TURN = "<|end|>"
# A role is one token, so a template needs no letters that a character tokenizer might lack.
TURN_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", END_OF_TURN)
_TEMPLATE = (
    "{{ START }}{% for message in messages %}"
    "{% if message['role'] not in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ raise_exception('This model takes only system, user, assistant and tool turns.') }}"
    "{% endif %}{{ '<|' + message['role'] + '|>' }}"
    "{% if message['reasoning_content'] %}"
    "{{ '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message['content'] + '<|end|>' }}"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt else '' }}"
)


def with_turn_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """With those tokens after its own, their template, and the last as its main end.

    One that has a chat template, or a use for one of those spellings, stays as it is.
    """
    if tokenizer.chat_template or not tokenizer.added_tokens.keys().isdisjoint(TURN_TOKENS):
        return tokenizer
    first = tokenizer.vocab_size
    ids = dict(enumerate(TURN_TOKENS, start=first))
    if isinstance(tokenizer, BpeTokenizer):
        grown: Tokenizer = replace(
            tokenizer,
            tokens=(*tokenizer.tokens, *map(str.encode, TURN_TOKENS)),
            special=tokenizer.special.union(ids),
            added=tokenizer.added.union(ids),
        )
    elif isinstance(tokenizer, ImportedTokenizer):
        new = [added_token(i, spelling, special=True) for i, spelling in ids.items()]
        grown = _with_added_tokens(tokenizer, [*tokenizer.record["added_tokens"], *new])
    else:
        return tokenizer

    end = first + TURN_TOKENS.index(END_OF_TURN)
    opening = json.dumps(tokenizer.decode(tokenizer.prefix))
    named = dict(tokenizer.metadata.named or {"bos_token": tokenizer.first_id})
    # Some servers stop at this one alone. But in other vocabularies, it is what parts documents.
    if tokenizer.spelling(tokenizer.end_of_text) in SEPARATORS:
        named["eos_token"] = end
    return grown.with_metadata(
        named=named,
        chat_template=_TEMPLATE.replace("START", opening),
        ends=tuple(dict.fromkeys((end, tokenizer.eos, *tokenizer.metadata.ends))),
    )


def without_turn_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """The one that it was made from, which reads their spellings as text. Others stay the same."""
    first = tokenizer.vocab_size - len(TURN_TOKENS)
    ids = range(first, tokenizer.vocab_size)
    if [tokenizer.added_tokens.get(spelling) for spelling in TURN_TOKENS] != list(ids):
        return tokenizer
    if isinstance(tokenizer, BpeTokenizer):
        plain: Tokenizer = replace(
            tokenizer,
            tokens=tokenizer.tokens[:first],
            special=tokenizer.special.difference(ids),
            added=tokenizer.added.difference(ids),
        )
    elif isinstance(tokenizer, ImportedTokenizer):
        own = [token for token in tokenizer.record["added_tokens"] if token["id"] < first]
        plain = _with_added_tokens(tokenizer, own)
    else:
        return tokenizer
    ends = tuple(i for i in tokenizer.metadata.ends if i < first)
    named = {name: i for name, i in tokenizer.metadata.named.items() if i < first}
    return plain.with_metadata(chat_template=None, ends=ends, named=named)


def reads_tokens_of(tokenizer: Tokenizer, other: Tokenizer) -> bool:
    """Whether the other's ids mean the same to it. A chat model reads those of its base."""
    return other == tokenizer or other == without_turn_tokens(tokenizer)


def _with_added_tokens(tokenizer: ImportedTokenizer, tokens: list[Json]) -> ImportedTokenizer:
    """In its file too, which an export may write as it is."""
    record = json.loads(tokenizer.file) | {"added_tokens": tokens}
    if isinstance(vocabulary := record["model"]["vocab"], dict):  # An export lists them here too.
        record["model"]["vocab"] = {s: i for s, i in vocabulary.items() if s not in TURN_TOKENS}
    changes = {key: value for key, value in tokenizer.changes.items() if key != "added_tokens"}
    file = json.dumps(record, ensure_ascii=False)
    return replace(tokenizer, file=file, changes=changes, known_as=None)
