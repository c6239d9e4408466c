"""The option --plugin, which may stand before a command or among its own options."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option


def _load(names: list[str] | None) -> None:
    for name in names or ():
        from lm.registry import load_plugin

        load_plugin(name)


Plugins = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="FILE.py|MODULE",
        help="Run this code first, to add a part such as an objective or a layer. Repeatable.",
        callback=_load,
        expose_value=False,
    ),
]


def taking_plugins(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def with_option(*arguments: Any, plugin: object = None, **options: Any) -> None:
        command(*arguments, **options)

    signature = inspect.signature(command)
    option = inspect.Parameter(
        "plugin", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Plugins
    )
    parameters = [*signature.parameters.values(), option]
    with_option.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    with_option.__annotations__ = command.__annotations__ | {"plugin": Plugins}
    return with_option
