"""Reading TOML as people save it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.errors import UserError


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """`{"model": {"width": 8}}` as `{"model.width": 8}`."""
    flat = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            flat.update({f"{name}.{key}": inner for key, inner in dotted(value).items()})
        else:
            flat[name] = value
    return flat


def read_toml(path: Path) -> dict[str, Any]:
    raw = path.read_bytes()
    try:
        # Windows editors add byte-order marks, and PowerShell writes UTF-16.
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
