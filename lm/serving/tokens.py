"""The tokenizer's endpoints, for clients that send ids and have no copy of it."""

from lm.serving.bodies import DetokenizeBody, TokenizeBody
from lm.serving.errors import ApiError
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.chat import unused_mark
from lm.upgrades import Json


def describe(tokenizer: Tokenizer) -> Json:
    named = {"eos_token": tokenizer.end_of_text, **tokenizer.metadata.named}
    if tokenizer.prefix:
        named["bos_token"] = tokenizer.first_id
    return {
        **{name: tokenizer.spelling(token) for name, token in named.items()},
        "vocab_size": tokenizer.vocab_size,
        "chat_template": tokenizer.chat_template,
    }


def tokenize(tokenizer: Tokenizer, body: TokenizeBody) -> Json:
    """A special token's spelling gives its id here, which is how clients find the end token's."""
    prefix = tokenizer.prefix if body.add_special_tokens else ()
    tokens = [*prefix, *tokenizer.encode_marked(body.prompt, unused_mark(set(body.prompt)))]
    return {"tokens": tokens, "count": len(tokens)}


def detokenize(tokenizer: Tokenizer, body: DetokenizeBody) -> Json:
    size = tokenizer.vocab_size
    if not all(0 <= token < size for token in body.tokens):
        raise ApiError(f"Token ids are from 0 to {size - 1}.", "tokens")
    text = tokenizer.decode(body.tokens)
    return {"prompt": text.removeprefix(" ") if tokenizer.adds_space else text}
