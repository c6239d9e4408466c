"""Saving a checkpoint. Each host writes its own shards, and the first adds a last file."""

import asyncio
import itertools
import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jaxtyping import Array

from lm.errors import UserError
from lm.files import check_lock, sync, write_json
from lm.model.stacking import is_stacked
from lm.runs.checkpoints.library import literal_path, orbax, plain_path, writing_to_any_disk
from lm.runs.checkpoints.manifest import (
    COMMIT_FILE,
    MANIFEST,
    Identity,
    Manifest,
    StoredArray,
    gist,
    write_checksums,
)

FILE_BYTES = 64 << 20
SHARED_WRITE_BYTES = 1 << 20  # Replicas divide the writing of an array, in no smaller parts.
TIMEOUT_SECONDS = 3600
_barriers = itertools.count()

Groups = Mapping[str, Mapping[str, Array]]  # global arrays, by group and then by name


class Save:
    """All hosts make one together. That takes as long as copying their shards off the devices.

    A CPU has no memory of its own to copy them out of, so its arrays must be left as they are until
    `written` is done.
    """

    def __init__(
        self,
        folder: Path,
        through: Path,  # the folder, or a link to it from beside it
        groups: Groups,
        identity: Identity | None,  # Only the first host needs it.
        before_commit: Callable[[], None] = lambda: None,
    ):
        self._folder, self._through, self._before_commit = folder, through, before_commit
        # Orbax must make the folder that it saves in, so it gets one for its own few files.
        self._scratch = folder.with_name(f".{through.name.lstrip('.')}.unfinished-orbax")
        # Groups end in any order, and the first adds the manifest.
        self._sealing = threading.Lock()
        self.written: list[Future[None]] = [Future() for _ in groups]
        described = {
            group: {name: StoredArray(shape=a.shape, dtype=a.dtype.name) for name, a in of.items()}
            for group, of in groups.items()
        }
        self._manifest = None
        if identity:
            self._manifest = Manifest(
                identity=identity, hosts=jax.process_count(), checksums_of="files", arrays=described
            )
        with ExitStack() as stack:
            ocp = stack.enter_context(orbax())
            stack.enter_context(writing_to_any_disk())
            parent = stack.enter_context(plain_path(folder.parent, on_all_hosts=True))
            parts = {
                group: _Group(self, parent / through.name / group, dict(arrays), written)
                for (group, arrays), written in zip(groups.items(), self.written, strict=True)
            }
            with self._explaining(), _context(ocp, groups):
                self._response = ocp.save_checkpointables_async(parent / self._scratch.name, parts)
            self._open = stack.pop_all()

    def finish(self) -> None:
        """Waits until the checkpoint is committed, and would outlast a power cut."""
        with self._open, self._explaining():
            self._response.result()
            if jax.process_index() == 0:
                files = filter(Path.is_file, self._scratch.iterdir())
                for path in sorted(files, key=lambda path: path.name == COMMIT_FILE):
                    path.replace(self._through / path.name)
                for path in [*self._through.iterdir(), self._through, self._folder.parent]:
                    sync(path)

    def seal(self, group: str) -> None:
        """What this host adds to a group's arrays."""
        with self._sealing:
            if self._manifest and not (self._through / MANIFEST).exists():
                write_json(self._through / MANIFEST, self._manifest.model_dump())
                self._before_commit()
        write_checksums(self._through, group, jax.process_index())

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax reports a full disk as one of several types.
            check_lock(self._folder)
            raise UserError(
                f"Could not save {self._folder} ({gist(error)}). Earlier checkpoints are intact. "
                "If the disk is full, make room; the same command then resumes."
            ) from None


class _Group:
    """One of Orbax's checkpointables: a tree of arrays, sealed by all hosts before the commit."""

    def __init__(self, save: Save, folder: Path, arrays: dict[str, Array], written: Future[None]):
        self._save, self._folder, self._arrays, self._written = save, folder, arrays, written
        self._barrier = str(next(_barriers))

    async def save(self, directory: Any) -> Awaitable[None]:
        from orbax.checkpoint import v1 as ocp

        arrays, self._arrays = self._arrays, {}
        with suppress(OSError):  # An error here would leave Orbax waiting. The writing reports it.
            self._folder.mkdir(parents=True, exist_ok=True)
        made: Any = _ExistingFolder(literal_path(self._folder))
        writing = [await ocp.handlers.PyTreeHandler().save(made, arrays)]

        async def in_the_background() -> None:
            await writing.pop()
            self._written.set_result(None)
            await asyncio.to_thread(self._save.seal, self._folder.name)
            await ocp.multihost.sync_global_processes(
                "lm-sealed", operation_id=self._barrier, timeout=TIMEOUT_SECONDS
            )

        return in_the_background()

    async def load(self, directory: Any) -> Awaitable[None]:
        raise TypeError("A saved group is a plain tree, which Orbax's PyTreeHandler reads.")


@dataclass(frozen=True)
class _ExistingFolder:
    """Orbax's `PathAwaitingCreation`, for a folder that is there."""

    path: Any

    def __truediv__(self, name: str) -> "_ExistingFolder":
        return _ExistingFolder(self.path / name)

    async def await_creation(self) -> Any:
        return self.path


def _context(ocp: Any, groups: Groups) -> Any:
    context = ocp.Context()
    context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE  # Buckets rename no folders.
    context.asynchronous.timeout_secs = TIMEOUT_SECONDS
    context.file.skip_sync_file_validations = True  # A network disk remembers what was absent.
    saving = context.array.saving
    # XLA caps pinned memory at 64 GB. `transfer_concurrent_bytes` is no remedy, since Orbax would
    # then copy some arrays later, when the next step has taken them.
    saving.enable_pinned_host_transfer = False
    saving.use_compression = False  # Weights hardly shrink, and it would copy them all.
    # A chunk is a shard, or one layer of a scan's. TensorStore would copy any smaller cut, all at
    # once, and Orbax cuts whatever is larger than a file.
    saving.scoped_storage_options_creator = lambda path, _: saving.StorageOptions(
        shard_axes=(0,) if is_stacked(path[-1].key) else None
    )
    chunks = (
        _chunk_bytes(name, array) for arrays in groups.values() for name, array in arrays.items()
    )
    saving.ocdbt_target_data_file_size = max(FILE_BYTES, *chunks)
    saving.use_replica_parallel = jax.process_count() > 1
    saving.min_slice_bytes_for_replica_parallel = SHARED_WRITE_BYTES
    saving.enable_write_sharding_file = False  # The reader chooses its own.
    return context


def _chunk_bytes(name: str, array: Array) -> int:
    shard = array.sharding.shard_shape(array.shape)
    return math.prod(shard[1:] if is_stacked(name) else shard) * array.itemsize
