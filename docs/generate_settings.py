"""Writes the reference in docs/settings.md from the schema and the presets. `make docs` runs it."""

import ast
import inspect
import json
import re
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import Any

from lm.config.base import Section
from lm.config.preset_files import preset_purposes
from lm.config.rules import Rule
from lm.config.schema import Config, rule_of

PAGE = Path(__file__).with_name("settings.md")
MARKER = "<!-- `make docs` writes the rest from lm/config/ and configs/. Make changes there. -->\n"
WIDTH = 100

_KINDS = {"integer": "a whole number", "number": "a number", "string": "text", "null": "unset"}
_PLURALS = {"integer": "whole numbers", "number": "numbers", "string": "strings"}
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


def page() -> str:
    """The page as it should be: its introduction, which is written by hand, and the reference."""
    introduction = PAGE.read_text("utf-8").partition(MARKER)[0]
    sections = [_section(name) for name in Config.model_fields]
    return introduction + "\n".join([MARKER, _presets(), _rules(), *sections])


def descriptions(section: type[Section]) -> dict[str, str]:
    """The docstring under each field. Python drops those, so they are read from the source."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(section))).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for field, following in pairwise(definition.body):
        match field, following:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found


def allowed(schema: dict[str, Any]) -> str:
    """In words, the values that a field's JSON schema takes."""
    if "anyOf" in schema:
        return ", or ".join(allowed(choice) for choice in schema["anyOf"])
    if "const" in schema:
        return f"`{schema['const']}`"
    if "enum" in schema:
        *others, last = [f"`{value}`" for value in schema["enum"]]
        return f"{', '.join(others)} or {last}" if others else last
    if schema["type"] == "boolean":
        return "`true` or `false`"
    if schema["type"] == "array":
        return _allowed_list(schema)
    return _KINDS[schema["type"]] + _bounds(schema)


def _allowed_list(schema: dict[str, Any]) -> str:
    if fixed := schema.get("prefixItems"):
        return f"a list of {len(fixed)} {_PLURALS[fixed[0]['type']]}"
    item = schema["items"]
    if "enum" in item:
        return f"a list in which each item is {allowed(item)}"
    most = f"up to {schema['maxItems']:,} " if "maxItems" in schema else ""
    return f"a list of {most}{_PLURALS[item['type']]}{_bounds(item)}"


def _bounds(schema: dict[str, Any]) -> str:
    bounds = [f"{words} {schema[key]:,}" for key, words in _BOUNDS.items() if key in schema]
    return f" ({' and '.join(bound.removesuffix('.0') for bound in bounds)})" if bounds else ""


def _default(value: object) -> str:
    """As it would be typed on the command line."""
    if value is None:
        return "unset"
    if value in ("", []):
        return "empty"
    if isinstance(value, list):
        return f"`{','.join(map(str, value))}`"
    return f"`{value}`" if isinstance(value, str) else f"`{json.dumps(value).removesuffix('.0')}`"


def _rule_name(rule: Rule) -> str:
    return rule.name.lower().replace("_", " ")


def _presets() -> str:
    rows = [
        f"| [`{name}`](../configs/{name}.toml) | {_with_flags_as_code(purpose)} |\n"
        for name, purpose in preset_purposes().items()
    ]
    return "## Presets\n\n| Preset | What it is for |\n|---|---|\n" + "".join(rows)


def _with_flags_as_code(text: str) -> str:
    return re.sub(r"--[\w-]+", r"`\g<0>`", text)


def _rules() -> str:
    introduction = (
        "Each setting below names its rule, which says what may become of it when you\n"
        "[resume the run](training.md#stopping-and-resuming) or "
        "[branch from it](checkpoints.md#branches).\n"
    )
    items = [_item(f"**{_rule_name(rule).capitalize()}.** {rule.value}") for rule in Rule]
    return f"## Rules for resuming\n\n{introduction}\n" + "\n".join(items) + "\n"


def _section(name: str) -> str:
    defaults = getattr(Config(), name)
    meanings = descriptions(type(defaults))
    schemas = defaults.model_json_schema()["properties"]
    entries = []
    for key, default in defaults.model_dump(mode="json").items():
        if key not in meanings:
            raise ValueError(f"{name}.{key} needs a docstring under its field in lm/config/.")
        rule = _rule_name(rule_of(f"{name}.{key}"))
        facts = f"*Default:* {_default(default)}. *Takes:* {allowed(schemas[key])}. *Rule:* {rule}."
        entries.append(_item(f"**`{name}.{key}`**: {meanings[key]}") + f"<br>\n  {facts}\n")
    return f"## {name}\n\n" + "".join(entries)


def _item(text: str) -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
