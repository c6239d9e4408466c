"""A run's own copies of other runs' checkpoints, which those runs are then free to prune.

A copy is a small run folder with one checkpoint. Its weights are hard links where the disk allows,
so they take no room while the original is there.
"""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lm.errors import UserError
from lm.files import check_lock, full_path, read_json, sync, write_bytes, write_json
from lm.records import Record, read_record
from lm.runs.checkpoints.manifest import UnusableCheckpoint, verify_copy
from lm.runs.folder import RunFolder
from lm.runs.record import FORMAT_VERSION
from lm.runtime.progress import Activity
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

BASE = "lm-base"  # the model that LoRA adapts, for as long as the run lives
START = ".lm-start"  # what --init or --branch named, until the run has a checkpoint of its own
_RECORD = "lm-copy.json"  # It is written last.


class _CopyRecord(Record):
    format_version: int = FORMAT_VERSION
    original: str
    step: int


class Copy(NamedTuple):
    run: RunFolder
    step: int
    original: Path  # where the checkpoint was

    @property
    def checkpoint(self) -> Path:
        return self.run.checkpoint(self.step)

    def stands_in_for(self, name: str | Path) -> bool:
        """Whether `name` is the original, or its run, and is gone."""
        path = full_path(name)
        return path in (self.original, self.original.parents[1]) and not path.exists()


def base_of(run: RunFolder) -> Copy | None:
    return _copy_in(run.path / BASE)


def start_of(run: RunFolder) -> Copy | None:
    return _copy_in(run.path / START)


def original_of(name: str | Path) -> str:
    """The name itself, unless it is that of a copy's checkpoint."""
    copy = _copy_in(Path(name).parent.parent)
    return str(copy.original if copy else name)


def keep_base(run: RunFolder, checkpoint: Path) -> None:
    _keep(RunFolder(checkpoint.parents[1]), int(checkpoint.name), ["parameters"], run.path / BASE)


def keep_start(
    run: RunFolder, source: RunFolder, step: int | None, groups: Sequence[str] | None
) -> None:
    """With no step, of the checkpoint that `source` stands for. With no groups, all of it."""
    folder, copy = run.path / START, start_of(run)
    if copy and step is not None and copy.stands_in_for(source.checkpoint(step)):
        return
    source.read_checkpoint(step, partial(_keep, source, groups=groups, folder=folder))


def drop_base(run: RunFolder) -> None:
    _remove(run.path / BASE)


def drop_start(run: RunFolder) -> None:
    _remove(run.path / START)


def _copy_in(folder: Path) -> Copy | None:
    try:
        record = read_record(folder / _RECORD, _CopyRecord, FORMAT_VERSION)
    except (UserError, NotADirectoryError):
        return None
    return Copy(RunFolder(folder), record.step, Path(record.original))


def _keep(source: RunFolder, step: int, groups: Sequence[str] | None, folder: Path) -> None:
    checkpoint, copy = source.checkpoint(step), RunFolder(folder)
    if source.path.resolve() == folder.resolve():
        return
    manifest = source.checkpoints().manifest_if_kept(step)
    groups = groups or list(manifest.arrays)
    others = manifest.arrays.keys() - groups
    _remove(folder)
    try:
        with Activity(f"keeping {checkpoint}"):
            for path in checkpoint.rglob("*"):
                name = path.relative_to(checkpoint)
                if path.is_file() and name.parts[0] not in others:
                    link_or_copy(path, copy.checkpoint(step) / name)
            verify_copy(copy.checkpoint(step), manifest, groups)
    except FileNotFoundError as error:
        raise UnusableCheckpoint(f"{checkpoint} is damaged ({error.filename} is gone).") from None
    finally:
        source.checkpoints().manifest_if_kept(step)
    _copy_settings(source, copy)
    if base := _base_checkpoint(source):
        keep_base(copy, base)
    record = _CopyRecord(original=original_of(full_path(checkpoint)), step=step)
    write_json(folder / _RECORD, record.model_dump())


def _copy_settings(source: RunFolder, copy: RunFolder) -> None:
    """They are not linked, since people edit them."""
    write_bytes(copy.path / TOKENIZER_FILE, (source.path / TOKENIZER_FILE).read_bytes())
    settings, base = read_json(source.settings), source.record().base
    if base and base.beside:
        place = full_path(source.path / base.beside)
        settings["base"]["beside"] = os.path.relpath(place, full_path(copy.path))
    write_json(copy.settings, settings)


def _base_checkpoint(run: RunFolder) -> Path | None:
    """If it is a LoRA run on another run. An earlier release's has no copy, only the names."""
    if copy := base_of(run):
        return copy.checkpoint
    if (base := run.record().base) and base.beside:
        for path in (Path(base.name), full_path(run.path / base.beside)):
            if path.is_dir() and RunFolder(path.parent.parent).exists():
                return path
    return None


def link_or_copy(path: Path, to: Path) -> None:
    check_lock(to)
    to.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(path.resolve(), to)
    except OSError:  # as on another disk, or on a bucket
        shutil.copyfile(path, to)
        sync(to)


def _remove(folder: Path) -> None:
    check_lock(folder)
    if folder.exists():
        (folder / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)  # NFS keeps a file that is still open.
