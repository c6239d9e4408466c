"""Reading a checkpoint: whole, into a host's memory, or straight into the shards of a layout."""

import asyncio
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lm.errors import UserError
from lm.model.stacking import unstack_layers
from lm.runs.checkpoints.library import literal_path, orbax, plain_path
from lm.runs.checkpoints.manifest import (
    Manifest,
    StoredArray,
    UnreadableCheckpoint,
    UnusableCheckpoint,
    reading,
    unreadable,
    verify,
)
from lm.runs.placement import Placement
from lm.runtime import hosts

PARTS = 16  # What is being read is in memory twice, so a state is read a part at a time.
SMALLEST_PART_BYTES = 32 << 20

Loaded = dict[str, dict[str, Any]]  # arrays, by group and then by name


def load_checkpoint(
    folder: Path,
    read_manifest: Callable[[], Manifest],
    groups: Sequence[str],
    placement: Placement | None = None,
) -> Loaded:
    """With a placement, all hosts must call it. They share the checking, and agree on damage."""
    if placement is None:
        return _load_patiently(folder, read_manifest, groups, None)
    damage = None
    with hosts.together():
        advice = "If its run is still saving, name one checkpoint, as in RUN/checkpoints/STEP."
        hosts.agree("the checkpoint that they would read", folder.name, advice)
        try:
            loaded = _load_patiently(folder, read_manifest, groups, placement)
        except UnusableCheckpoint as error:
            damage = str(error)
    if damage := hosts.first_message(damage):
        raise UnusableCheckpoint(damage)
    loaded = {group: placement.fit(arrays) for group, arrays in loaded.items()}
    missing = set(placement.wanted).difference(*loaded.values())
    if "optimizer" in groups and missing:
        raise UnusableCheckpoint(f"{folder} has no {min(missing)}, which this run needs.")
    return loaded


def _load_patiently(
    folder: Path,
    read_manifest: Callable[[], Manifest],
    groups: Sequence[str],
    placement: Placement | None,
) -> Loaded:
    """A network disk's bad moment is not damage, so a failure must repeat, with files that open."""

    def load() -> Loaded:
        manifest = read_manifest()
        try:
            return _load(folder, manifest, groups, placement)
        finally:
            read_manifest()  # What was read counts only if the checkpoint was not being pruned.

    with suppress(UnusableCheckpoint, UnreadableCheckpoint):
        return load()
    try:
        with suppress(FileNotFoundError):
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb") as file:
                    file.read(1)
    except OSError as error:
        raise unreadable(folder, error) from None
    return load()


def _load(
    folder: Path, manifest: Manifest, groups: Sequence[str], placement: Placement | None
) -> Loaded:
    if manifest.checksums_of == "files":
        share = (jax.process_index(), jax.process_count()) if placement else (0, 1)
        verify(folder, manifest, groups, *share)
    loaded: Loaded = {group: {} for group in groups}
    with reading(folder):
        for group in groups:
            if group not in manifest.arrays:
                raise UserError(f"it has no {group}")
            for name, array in _read(folder, group, manifest.arrays[group], placement):
                if placement:
                    loaded[group][name] = placement.place(name, array)
                else:
                    loaded[group] |= unstack_layers(name, array)
    return loaded


def _read(
    folder: Path, group: str, stored: dict[str, StoredArray], placement: Placement | None
) -> Iterator[tuple[str, Any]]:
    def target(name: str) -> Any:
        shape, dtype = stored[name].shape, stored[name].dtype
        if placement and stored[name].crc32 is None:  # An array's own checksum needs it whole.
            return jax.ShapeDtypeStruct(shape, dtype, sharding=placement.sharding(name, shape))
        return np.broadcast_to(np.zeros((), dtype), shape)

    with orbax() as ocp, plain_path(folder) as path, ThreadPoolExecutor(1) as thread:
        context, host = ocp.Context(), jax.process_index()
        context.pytree.loading.partial_load = True
        # Its handler, unlike `load`, meets no other host, so one that fails leaves none waiting.
        context.multiprocessing.primary_host = host
        context.multiprocessing.active_processes = {host}

        async def read(targets: dict[str, Any]) -> Any:
            with context:
                place = literal_path(path / group)
                return await (await ocp.handlers.PyTreeHandler().load(place, targets))

        for names in _parts(stored):
            # In a thread, since a notebook's own runs an event loop already.
            part = thread.submit(asyncio.run, read({name: target(name) for name in names})).result()
            for name in names:
                array, expected = part.pop(name), stored[name]
                if getattr(array, "shape", None) != expected.shape or (
                    expected.crc32 is not None
                    and zlib.crc32(np.ascontiguousarray(array).data) != expected.crc32
                ):
                    raise UserError(f"{name} fails its checksum")
                yield name, array


def _parts(stored: dict[str, StoredArray]) -> Iterator[list[str]]:
    """The largest come first, while the most memory is free."""
    sizes = {name: 4 * math.prod(array.shape) for name, array in stored.items()}
    most = max(SMALLEST_PART_BYTES, sum(sizes.values()) // PARTS)
    names: list[str] = []
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if names and sum(sizes[each] for each in names) + sizes[name] > most:
            yield names
            names = []
        names.append(name)
    if names:
        yield names
