"""Names of files as they appear in what gets passed on: exports, reports, results and trackers.

An absolute path gives away its owner's folders, and means nothing on another machine.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from lm.config.addresses import JOINTS, is_address, without_secrets
from lm.config.schema import names_files
from lm.files import checkpoint_parts

_BEFORE_A_PATH = re.compile(r"(?!https?:)\w{2,}:(?=~|/(?!/))")  # as in sqlite:/home/me/notes.db


def portable(name: str, folders: int = 0) -> str:
    """An absolute path's last part, after so many of its folders. A relative path stays whole."""
    return "".join(_portable(part, folders) for part in JOINTS.split(name))  # as in "a and b"


def _portable(name: str, folders: int) -> str:
    if is_address(name):
        name = without_secrets(name)
    if prefix := _BEFORE_A_PATH.match(name):
        return prefix[0] + _portable(name.removeprefix(prefix[0]), folders)
    if is_address(name):
        return name
    if name.startswith("hf:"):  # A local folder may stand for a data set.
        return "hf:" + _portable(name.removeprefix("hf:"), folders)
    if not (os.path.isabs(name) or name.startswith("~")):
        return name
    parts = PurePath(os.path.normpath(name)).parts[1:]
    if checkpoint_parts(Path(name)):
        folders += 2  # A step says nothing without its run.
    elif parts and re.search(r"[*?]", parts[-1]):
        folders += sum(bool(re.search(r"[*?]", part)) for part in parts)
    return "/".join(parts[-1 - folders :]) or name


def portable_names(names: Iterable[str]) -> dict[str, str]:
    """Names that differ still do, by as few of their folders as that takes."""
    short = {name: portable(name) for name in names}
    for folders in range(1, max((name.count(os.sep) for name in short), default=0)):
        uses = Counter(short.values())
        short |= {name: portable(name, folders) for name in short if uses[short[name]] > 1}
    return short


def portable_settings(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Of each run's settings, by their dotted names."""
    paths = [{key: run[key] for key in run if names_files(key) and run[key]} for run in runs]
    values = [value for of_run in paths for value in of_run.values()]
    short = portable_names(name for v in values for name in ([v] if isinstance(v, str) else v))

    def shortened(value: str | Sequence[str]) -> str | list[str]:
        return short[value] if isinstance(value, str) else [short[name] for name in value]

    return [
        {**run, **{key: shortened(value) for key, value in of_run.items()}}
        for run, of_run in zip(runs, paths, strict=True)
    ]
