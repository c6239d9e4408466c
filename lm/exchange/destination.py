"""The folder that an export goes to. It appears whole or not at all, and replaces nothing."""

import glob
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from lm.errors import UserError
from lm.files import write_text

_WRITTEN_LAST = ("config.json", "adapter_config.json")  # by which a folder is known as a model
_RANDOM_DIGITS = 6  # in the name of an unfinished folder


def check_destination(folder: Path) -> None:
    """It also removes the hidden folder of an export to there that was killed."""
    full = folder.resolve()
    pattern = f".{glob.escape(full.name)}.unfinished-{'[0-9a-f]' * _RANDOM_DIGITS}"
    for leftover in full.parent.glob(pattern):
        shutil.rmtree(leftover, ignore_errors=True)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Choose a new folder, or remove it.")


@contextmanager
def appearing_whole(folder: Path, card: str) -> Iterator[Path]:
    """Yields a hidden folder to fill, which holds the model card already."""
    folder = folder.resolve()
    unfinished = folder.with_name(f".{folder.name}.unfinished-{uuid.uuid4().hex[:_RANDOM_DIGITS]}")
    unfinished.mkdir(parents=True)
    try:
        write_text(unfinished / "README.md", card)
        yield unfinished
        if folder.exists():  # It may be someone's working folder, or a mount, so it stays.
            for path in sorted(unfinished.iterdir(), key=lambda p: p.name in _WRITTEN_LAST):
                shutil.move(path, folder)
        else:
            shutil.move(unfinished, folder)  # which copies, where a folder cannot be renamed
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def save_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    for name, tensor in tensors.items():  # safetensors would write a transposed view as it lies.
        tensors[name] = np.ascontiguousarray(tensor)
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except Exception as error:  # It has its own type for a full disk.
        raise UserError(f"Could not write the weights in {path.parent.parent} ({error}).") from None
    shutil.copymode(path.with_name("README.md"), path)  # It would be for its owner alone.
