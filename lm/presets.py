"""How a preset, a user's TOML file and overrides combine into one `Config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.config import Config, dotted, read_toml
from lm.errors import UserError, suggest


def _folder() -> Path:
    """Inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def presets(release: str | None = None) -> dict[str, Path]:
    """The shipped presets, as they are or as an earlier release had them."""
    folders = [_folder(), *([_folder() / "earlier" / release] if release else [])]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.toml"))}


def keys_in_own_file(preset: str | Path) -> set[str]:
    """What a user's TOML file sets; nothing, for a preset."""
    return set() if str(preset) in presets() else set(dotted(read_toml(Path(preset).expanduser())))


def earlier_releases() -> list[str]:
    """Each has a folder of the presets that have changed since, so that its runs still resume."""
    return sorted(path.name for path in (_folder() / "earlier").iterdir())


def load_config(
    preset: str | Path, overrides: Mapping[str, Any] | None = None, release: str | None = None
) -> Config:
    """Reads a preset by name or a TOML file by path, then applies `overrides`."""
    path = presets(release).get(str(preset), Path(preset).expanduser())
    if not path.is_file():
        raise UserError(
            f"{preset} is no preset and no TOML file. {suggest(str(preset), presets())}"
        )
    table = read_toml(path)
    base = table.pop("preset", None)
    if base is not None and str(base) not in presets():
        raise UserError(f"{path} names the unknown preset {base}. {suggest(str(base), presets())}")
    start = load_config(base, release=release) if base else Config()
    return start.changed(dotted(table), str(path)).changed(dotted(overrides or {}))
