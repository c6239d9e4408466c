"""Checkpoints: named arrays saved by Orbax, with checksums, since Orbax notices no flipped bit."""

import logging
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lm.errors import UserError
from lm.files import NewerFormat, read_versioned, sync, write_json

FORMAT_VERSION = 1
MANIFEST = "lm-checkpoint.json"

Arrays = Mapping[str, np.ndarray]


class DamagedCheckpoint(UserError):
    """A checkpoint that does not hold what was saved."""


def save_checkpoint(folder: Path, groups: Mapping[str, Arrays]) -> None:
    """`folder` appears whole or not at all. Whole arrays are saved, so no device layout is."""
    unfinished = folder.absolute().with_name(f".{folder.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _orbax() as ocp, _plainly(unfinished) as path:
            save = ocp.save_checkpointables if jax.process_count() == 1 else _save_alone
            save(path, {name: dict(arrays) for name, arrays in groups.items()})
        described = {
            group: {name: _describe(array) for name, array in arrays.items()}
            for group, arrays in groups.items()
        }
        write_json(unfinished / MANIFEST, {"format_version": FORMAT_VERSION, "arrays": described})
        for part in [*unfinished.rglob("*"), unfinished]:  # An older one is about to be removed.
            sync(part)
        unfinished.rename(folder)
        sync(folder.parent)
    except Exception as error:  # Orbax reports a full disk as one of several types.
        shutil.rmtree(unfinished, ignore_errors=True)
        raise UserError(
            f"Could not save {folder} ({_gist(error)}). Earlier checkpoints are intact; make room, "
            "then run the same command to resume."
        ) from None


def _save_alone(folder: Path, groups: Mapping[str, Arrays]) -> None:
    """Orbax's v1 save needs every host, on the devices. Its v0 does not, and v1 reads that too."""
    import orbax.checkpoint as v0

    alone = {"multiprocessing_options": v0.options.MultiprocessingOptions(active_processes={0})}
    handler = v0.CompositeCheckpointHandler(
        composite_options=v0.CompositeOptions(**alone),
        **{name: v0.PyTreeCheckpointHandler(use_zarr3=True, **alone) for name in groups},
    )
    items = {name: v0.args.PyTreeSave(arrays) for name, arrays in groups.items()}
    with v0.Checkpointer(handler, **alone) as checkpointer:
        checkpointer.save(folder, args=v0.args.Composite(**items))


def load_checkpoint(folder: Path, groups: Sequence[str]) -> dict[str, Arrays]:
    """A network disk's bad moment is not damage, so a failure must repeat, with files that open."""
    with suppress(DamagedCheckpoint):
        return _load(folder, groups)
    try:
        with suppress(FileNotFoundError):
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb") as file:
                    file.read(1)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or folder} ({error.strerror}). Try again, or move that "
            "checkpoint away to use an earlier one."
        ) from None
    return _load(folder, groups)


def _load(folder: Path, groups: Sequence[str]) -> dict[str, Arrays]:
    try:
        described = read_versioned(folder / MANIFEST, FORMAT_VERSION)["arrays"]
        wanted = {
            group: {name: np.empty(d["shape"], d["dtype"]) for name, d in described[group].items()}
            for group in groups
        }
        with _orbax() as ocp, _plainly(folder.absolute()) as path:
            loaded: dict[str, Arrays] = ocp.load_checkpointables(path, wanted)
    except (NewerFormat, MemoryError, ImportError):
        raise
    except Exception as error:  # Orbax raises a bare Exception for missing data.
        raise DamagedCheckpoint(f"{folder} is damaged ({_gist(error)}).") from None
    for group in groups:
        for name, description in described[group].items():
            if _describe(loaded[group][name]) != description:
                raise DamagedCheckpoint(f"{folder} is damaged ({name} fails its checksum).")
    return loaded


def _describe(array: np.ndarray) -> dict[str, Any]:
    checksum = zlib.crc32(np.ascontiguousarray(array).data)
    return {"shape": list(array.shape), "dtype": array.dtype.name, "crc32": checksum}


def _gist(error: Exception) -> str:
    return " ".join(str(error.__cause__ or error).split())[:160].removesuffix(".") or repr(error)


@contextmanager
def _plainly(path: Path) -> Iterator[Path]:
    """Orbax takes a path as a glob and as an address: under runs/x[1] it silently saves nothing."""
    if re.fullmatch(r"[\w ./-]*", path.as_posix().removeprefix(path.drive)):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, "link")).symlink_to(path.parent, target_is_directory=True)
        yield link / path.name


@contextmanager
def _orbax() -> Iterator[Any]:
    """Orbax is slow to import, and logs tracebacks for the failures that we report ourselves."""
    from orbax.checkpoint import v1

    logger, root = logging.getLogger("absl"), logging.getLogger()
    level, handlers = logger.level, list(root.handlers)
    logger.setLevel(logging.CRITICAL)
    # Arrays are whole, so this host works alone, and must not wait for others.
    context, host = v1.Context(), jax.process_index()
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = host, {host}
    context.memory.deepcopy_host_arrays = False  # We wait for the save, so nothing can change them.
    try:
        with context:
            yield v1
    finally:
        logger.setLevel(level)
        root.handlers[:] = handlers  # absl adds one, which would disable a host's basicConfig.
