"""Running a chat template. It comes with a downloaded model, so it gets only plain data."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from lm.errors import UserError


def render(template: str, variables: Mapping[str, object]) -> str:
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
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    # Jinja's own are Python's classes, whose methods can change any object of their type.
    environment.globals["dict"] = _DictMaker(fromkeys=lambda *given: dict.fromkeys(*given))
    environment.globals["namespace"] = _namespace
    return environment.from_string(template)


class _DictMaker(SimpleNamespace):
    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


class _PublicNamespace(Namespace):
    """Python looks up names such as `__class__` on an object, so a template may not set them."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"the name {name!r} in a namespace is unsafe")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **named: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*pairs, **named).items():
        namespace[name] = value
    return namespace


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
