"""How a preset, a user's TOML file and overrides combine into one `Config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.config.addresses import redact
from lm.config.model import ROPE_SETTINGS
from lm.config.preset_files import preset_folder
from lm.config.schema import Config, Request
from lm.config.toml import dotted, read_toml
from lm.errors import UserError, suggest

DIAL = "dial"  # the preset whose sizes come from laws


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(preset_folder().glob("*.toml"))}


def request_for(preset: str | Path, overrides: Mapping[str, Any]) -> Request:
    if str(preset) in presets():
        return Request(str(preset), tuple(sorted(overrides)))
    table = read_toml(Path(preset).expanduser())
    base = table.pop("preset", None)
    return Request(base, tuple(sorted({*overrides, *dotted(table)})))


def own_settings(preset: str | Path) -> dict[str, Any]:
    """What a user's file sets itself. A preset is no such file."""
    table = {} if str(preset) in presets() else read_toml(Path(preset).expanduser())
    return dotted({key: value for key, value in table.items() if key != "preset"})


def read_config(preset: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads a preset by name or a TOML file by path, then applies `overrides`."""
    overrides = dotted(overrides or {})
    return _changed(_read(preset, overrides), overrides, overrides, "the overrides")


def _read(preset: str | Path, overrides: Mapping[str, Any]) -> Config:
    path = presets().get(str(preset), Path(preset).expanduser())
    if not path.is_file():
        name = redact(str(preset))
        raise UserError(f"{name} is no preset and no TOML file. {suggest(name, presets())}")
    table = read_toml(path)
    base = table.pop("preset", None)
    if base is not None and str(base) not in presets():
        raise UserError(f"{path} names the unknown preset {base}. {suggest(str(base), presets())}")
    config = _read(base, overrides) if base else Config()
    return _changed(config, dotted(table), overrides, str(path))


def _changed(
    config: Config, settings: Mapping[str, Any], overrides: Mapping[str, Any], origin: str
) -> Config:
    """With --init, a scaling must suit that model, so until it is opened, the rest stands in."""
    has_a_start = any(each.get("train.init") for each in (overrides, settings, config.flat()))
    kind = settings.get("model.rope_scaling")
    if not has_a_start or str(kind) not in ROPE_SETTINGS.keys() - {"none"}:
        return config.changed(settings, origin)
    stand_ins: dict[str, Any] = {"model.positions": "rotary"}
    if "rope_original_context" in ROPE_SETTINGS[str(kind)]:
        stand_ins["model.rope_original_context"] = config.model.context
    return config.changed({**stand_ins, **settings}, origin)
