"""Where Orbax's habits do not suit a run: its logging, its paths, and its locks."""

import logging
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from lm.runtime import hosts

# Some mounts have no locks. And we sync the files ourselves, once training no longer waits.
_TENSORSTORE = {"file_io_locking": {"mode": "lockfile"}, "file_io_sync": False}


@contextmanager
def orbax() -> Iterator[Any]:
    """It is slow to import, and logs tracebacks for the failures that we report ourselves."""

    def silence(_: logging.LogRecord) -> bool:
        return False

    # Each use adds and removes its own, so threads can overlap. Finding no handler, absl would
    # add one, and so disable a program's later basicConfig.
    absl, root, handler = logging.getLogger("absl"), logging.getLogger(), logging.NullHandler()
    absl.addFilter(silence)
    root.addHandler(handler)
    try:
        from orbax.checkpoint import v1  # which logs too

        yield v1
    finally:
        absl.removeFilter(silence)
        root.removeHandler(handler)


@contextmanager
def writing_to_any_disk() -> Iterator[None]:
    """Orbax has no option for these settings of TensorStore, which writes its files."""
    from orbax.checkpoint._src.serialization.tensorstore_utils import _DEFAULT_OCDBT_TS_CONTEXT

    settings: dict[str, Any] = _DEFAULT_OCDBT_TS_CONTEXT
    settings.update(_TENSORSTORE)
    try:
        yield
    finally:
        for key in _TENSORSTORE:
            settings.pop(key, None)


@contextmanager
def plain_path(folder: Path, *, on_all_hosts: bool = False) -> Iterator[Path]:
    """The folder, or else a link to it.

    Orbax takes a path as a glob and as an address: under runs/x[1] it silently saves nothing. To
    save, it also needs the same path on every host.
    """
    folder = folder.absolute()
    is_plain = bool(re.fullmatch(r"[\w ./=,+@-]*", folder.as_posix().removeprefix(folder.drive)))
    home, number = tempfile.gettempdir(), secrets.randbits(31)
    if on_all_hosts and jax.process_count() > 1:
        if hosts.differing(str(folder)):
            is_plain = False
        home, number = "/tmp", hosts.gather(number)[0]  # Slurm gives each node its own TMPDIR.
    if is_plain:
        yield folder
        return
    link = Path(home, f"lm-checkpoints-{number}")
    with suppress(FileExistsError):  # Several hosts may be one machine.
        link.symlink_to(folder, target_is_directory=True)
    try:
        yield link
    finally:
        link.unlink(missing_ok=True)
