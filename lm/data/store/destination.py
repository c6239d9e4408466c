"""Making a store in a folder. One that is there already stays whole until the new one is."""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from lm.data.store.manifest import (
    WORK_FILE,
    WORK_FOLDER,
    DamagedStore,
    Store,
    is_store,
    open_store,
    write_store,
)
from lm.errors import UserError, log
from lm.files import check_lock, replacing, temporaries
from lm.locks import LEASE_FILE, LOCK_FILE, locked

SHARD = re.compile(r"[0-9a-f]{8}-[a-d]-(task-(\d+-)?)?\d+\.(tokens|marks)")
_WORK_FILES = (WORK_FILE, f"{WORK_FILE}-journal")


def check_destination(folder: Path) -> None:
    if not folder.exists() or is_store(folder):
        return
    if folder.is_file() or set(os.listdir(folder)) - {LOCK_FILE, LEASE_FILE}:
        raise UserError(f"{folder} exists and is no token store. Choose a new or empty folder.")


def another_store(place: object) -> UserError:
    return UserError(
        f"{place} holds a store that was made from other text, with other options or by an "
        "earlier release, and runs may need it. Choose another --out, or to replace it, add "
        "--overwrite."
    )


def open_or_build(folder: Path, key: str, build: Callable[[], Store], overwrite: bool) -> Store:
    """The store of this key. Its shards are named after the key, so they spoil no other's."""
    with locked(folder, wait=True):
        old_key = _key_in(folder)
        if old_key == key:
            with suppress(DamagedStore):
                store = open_store(folder)
                _remove_all_but(store.files(), store.folder)
                return store
        replaced = None if old_key == key else old_key
        if replaced and not overwrite:
            raise another_store(folder)
        _take_over_work(folder)
        try:
            store = build()
        except UserError:
            if replaced and not (folder / WORK_FOLDER).exists():  # Finished tasks are kept.
                _remove_all_but(folder.glob(f"{replaced[:8]}-*"), folder)
            raise
        write_store(store)
        _remove_all_but(store.files(), store.folder)
        if replaced:
            log.info("Replaced the store that was in %s.", folder)
        return store


def _take_over_work(folder: Path) -> None:
    """SQLite asks nobody before it writes. A suspended builder is left with files of no name."""
    for path in (folder / name for name in _WORK_FILES):
        if path.exists():
            with replacing(path) as copy:
                shutil.copyfile(path, copy)


def _key_in(folder: Path) -> str | None:
    with suppress(DamagedStore):
        return open_store(folder, verify=False).key
    return None


def _remove_all_but(shards: Iterable[Path], folder: Path) -> None:
    """What is left of the work, and all other shards."""
    check_lock(folder)
    for name in _WORK_FILES:
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / WORK_FOLDER, ignore_errors=True)
    own = set(shards)
    for path in folder.iterdir():
        if SHARD.fullmatch(path.name) and path not in own:
            path.unlink()
    for path in temporaries(folder):
        path.unlink(missing_ok=True)
