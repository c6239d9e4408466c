"""A conversation as ids, through the model's own chat template."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import accumulate, count, pairwise
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lm.errors import UserError, log
from lm.tokenizer.base import Tokenizer

_PRIVATE_USE = 0xF0000  # Unicode gives the characters from here on no meaning.
_PLAIN_TEMPLATE = (
    "{{ START }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ END if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Some templates print the date, and a run's tokens must be the same on any day.
_TRAINING_DAY = datetime(2024, 7, 26)
_MARKS = 4  # about how many tokens a template adds to a message


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
) -> list[int]:
    """As Transformers' `apply_chat_template`, except that a special token in a message stays text.

    The template writes the start token if the model wants one, so no prefix is added.
    """
    render, encode = _conversing(tokenizer, messages)
    return encode(render(len(messages), add_generation_prompt))


def encode_replies(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]
) -> Iterator[tuple[list[int], list[int]]]:
    """For each of the assistant's turns: the prompt that sampling would give it, and its reply.

    A reply ends with its end token. What the template writes after that opens the next prompt.
    """
    render, encode = _conversing(tokenizer, messages, strftime_now=_TRAINING_DAY.strftime)
    for n, message in enumerate(messages):
        if n and message["role"] == "assistant" and message.get("weight") != "0":
            prompt, whole = render(n, True), render(n + 1, False)
            if not whole.startswith(prompt):
                raise UserError(
                    "The model's chat template opens a reply in one way, and asks for one in "
                    "another. Give --prompt and --answer."
                )
            reply = encode(whole.removeprefix(prompt))
            ends = [place for place, token in enumerate(reply) if token in tokenizer.end_ids]
            yield encode(prompt), reply[: ends[0] + 1] if ends else [*reply, tokenizer.eos]


def with_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """Ready to be tuned on conversations: it has a template, and it stops where a turn ends.

    A base model may lack the first, or have a template whose end of turn is none of its end ids.
    """
    if tokenizer.chat_template is not None:
        chat = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        render, encode = _conversing(tokenizer, chat)
        special = set(tokenizer.added_tokens.values()) - tokenizer.metadata.not_special
        after = encode(render(2, False).rpartition("Hello")[2])
        closing = [token for token in after if token in special][:1]
        is_known = tokenizer.end_ids.issuperset(closing)
        return tokenizer if is_known else tokenizer.ending_also_at([tokenizer.eos, *closing])
    log.info("Note: the model has no chat template, so turns start with User: and Assistant:.")
    start, end = (json.dumps(tokenizer.decode(ids)) for ids in (tokenizer.prefix, [tokenizer.eos]))
    return tokenizer.with_metadata(
        chat_template=_PLAIN_TEMPLATE.replace("START", start).replace("END", end)
    )


def _conversing(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]], **variables: object
) -> tuple[Callable[[int, bool], str], Callable[[str], list[int]]]:
    """A function that renders the first few messages, and one that encodes what that gives."""
    if tokenizer.chat_template is None:
        raise UserError(
            "This model has no chat template, so it cannot hold a conversation. Give it a plain "
            "prompt, or choose an instruction-tuned model."
        )
    if not messages or not all(_is_message(message) for message in messages):
        raise UserError(
            'A conversation is a list of one or more {"role": ..., "content": ...}, in which '
            "both are strings."
        )
    ids = tokenizer.added_tokens
    special = [s for s, i in ids.items() if i not in tokenizer.metadata.not_special]

    # A character that nothing else holds goes before each special token that a message spells.
    used = set(tokenizer.chat_template).union(*(str(v) for m in messages for v in m.values()))
    mark = next(c for c in map(chr, count(_PRIVATE_USE)) if c not in used)
    typed = re.compile(f"(?={'|'.join(map(re.escape, special))})")
    marked = [
        {key: typed.sub(mark, v) if isinstance(v, str) else v for key, v in message.items()}
        for message in messages
    ]
    names = {name: tokenizer.decode([i]) for name, i in tokenizer.metadata.named.items()}
    template, written = (
        tokenizer.chat_template,
        "|".join(map(re.escape, sorted(ids, key=len, reverse=True))),
    )

    def render(count: int, add_generation_prompt: bool) -> str:
        given = {"messages": marked[:count], "add_generation_prompt": add_generation_prompt}
        text = _render(template, **given, tools=None, documents=None, **names, **variables)
        return text.replace(json.dumps(mark)[1:-1], mark)  # `tojson` may have escaped it.

    def encode(text: str) -> list[int]:
        encoded = []
        for n, part in enumerate(
            re.split(f"(?<!{mark})({written})", text)
        ):  # Every other is a token.
            encoded += [ids[part]] if n % 2 else tokenizer.encode_ordinary(part.replace(mark, ""))
        return encoded

    return render, encode


def cut_points(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]], spacing: int
) -> list[int]:
    """The user's turns at which a long conversation may start: one every `spacing` tokens or so.

    Each cut spoils the KV cache, so these stay where they are as the conversation grows.
    """
    lengths = (len(tokenizer.encode_ordinary(message["content"])) + _MARKS for message in messages)
    stretch = [before // max(1, spacing) for before in accumulate(lengths, initial=0)]
    turns = [n for n, message in enumerate(messages) if message["role"] == "user"]
    return [b for a, b in pairwise(turns) if stretch[b] > stretch[a] or b == turns[-1]]


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


def _render(template: str, **variables: object) -> str:
    try:
        return _compile(template).render(variables)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"The model's chat template is not valid Jinja, at line {error.lineno}: {error.message}"
        ) from None
    except Exception as error:  # A template is a program, and can fail in any way.
        reason = str(error) or type(error).__name__
        raise UserError(f"The model's chat template failed: {reason:.300}") from None


@lru_cache(maxsize=4)
def _compile(template: str) -> jinja2.Template:
    """Templates come with downloaded models, so they run in the sandbox."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(template)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
