"""Where the presets are, and what each is for. `lm train --help` reads this, so it loads little."""

from pathlib import Path

# The order in which presets are shown, with the main path first. Any others follow by name.
_ORDER = (
    *("tiny", "small", "dial", "shakespeare", "shakespeare-long", "finetune", "instruct"),
    *("fast-124m", "gpt2-124m", "gpt2-355m", "gpt2-774m", "gpt2-1558m"),
    *("transformer-2017", "translator", "translator-long", "transformer-base"),
    *("bert-small", "bert-base", "xlnet-small", "classify"),
)


def preset_folder() -> Path:
    """It is inside the package in a wheel, and beside the package in a checkout."""
    package = Path(__file__).parent.parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def preset_purposes() -> dict[str, str]:
    """What each preset is for, as the comment in the first line of its file says."""
    purposes = {}
    for path in sorted(preset_folder().glob("*.toml"), key=_place):
        first_line = path.read_text("utf-8").partition("\n")[0]
        purposes[path.stem] = first_line[1:].strip() if first_line.startswith("#") else ""
    return purposes


def _place(path: Path) -> tuple[int, str]:
    return _ORDER.index(path.stem) if path.stem in _ORDER else len(_ORDER), path.stem
