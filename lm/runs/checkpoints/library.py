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
# What passes for a bucket's address or a separator, and bytes that are no text. Windows, where a
# link needs a privilege, has no such paths.
_MISREAD = re.compile(r"^/(gs|s3|az|hf)/|gs:|[\\\ud800-\udfff]")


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


def literal_path(path: Path) -> Any:
    """Orbax's own type of path takes `[1]` in a name for a pattern, and so saves nothing there."""
    from orbax.checkpoint import v1 as ocp

    usual: Any = type(ocp.Context().file.path_class(path))

    class LiteralPath(usual):  # type: ignore[misc]
        def glob(self, pattern: str) -> Iterator[Any]:
            return map(LiteralPath, Path(self).glob(pattern))

    return LiteralPath(path)


@contextmanager
def plain_path(folder: Path, *, on_all_hosts: bool = False) -> Iterator[Path]:
    """The folder, or else a link to it, if Orbax would misread its path.

    To save, Orbax also needs the same path on every host.
    """
    folder = folder.absolute()
    is_plain = not _MISREAD.search(folder.as_posix())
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
