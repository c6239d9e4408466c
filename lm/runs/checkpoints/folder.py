"""A run's checkpoints: which are its own, which is the newest that opens, and which may go.

A save writes straight into `STEP/`. While it does, and while an old checkpoint is removed, the file
`.STEP.unfinished` stands beside it. So lm can tell its own leftovers from anything else.

The save reaches `STEP/` through a link of its own, which the run's next writer removes. Orbax's
threads ask for no lock, and so a save that wakes from suspension can spoil nothing.
"""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from lm.errors import UserError, log
from lm.files import check_lock
from lm.records import NewerFormat
from lm.runs.checkpoints.library import orbax
from lm.runs.checkpoints.load import Loaded, load_checkpoint
from lm.runs.checkpoints.manifest import (
    COMMIT_FILE,
    Manifest,
    UnusableCheckpoint,
    is_of_earlier_release,
    read_manifest,
)
from lm.runs.placement import Placement

T = TypeVar("T")


class ForeignCheckpoint(UnusableCheckpoint):
    """Another run's."""


class AnotherModel(ForeignCheckpoint):
    """Another run's, with another shape or tokenizer."""


class Checkpoints:
    """`check` raises `ForeignCheckpoint` for a step whose manifest is not the run's."""

    def __init__(self, path: Path, check: Callable[[int, Manifest], None]):
        self.path, self._check = path, check

    def listed(self) -> list[int]:
        """The run's own or not, intact or not."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        steps = [int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name)]
        return sorted(step for step in steps if not self._is_unfinished(step))

    def manifest(self, step: int) -> Manifest:
        """Of one of the run's own."""
        manifest = read_manifest(self.path / str(step))
        self._check(step, manifest)
        return manifest

    def own(self) -> list[int]:
        steps = []
        for step in self.listed():
            with suppress(UserError):
                self.manifest(step)
                steps.append(step)
        return steps

    def load(self, step: int, groups: Sequence[str], placement: Placement | None = None) -> Loaded:
        return load_checkpoint(
            self.path / str(step), partial(self.manifest_if_kept, step), groups, placement
        )

    def manifest_if_kept(self, step: int) -> Manifest:
        """A reader asks before and after it reads, since pruning unlists a step first."""
        if step not in self.listed():
            raise UnusableCheckpoint(
                f"{self.path / str(step)} is gone, as when its run trains on and prunes it. Name "
                "the run itself, for its newest checkpoint."
            )
        return self.manifest(step)

    def load_newest(
        self, groups: Sequence[str], placement: Placement | None = None
    ) -> tuple[int, Loaded]:
        return self.read_newest(lambda step: self.load(step, groups, placement))

    def read_newest(self, read: Callable[[int], T]) -> tuple[int, T]:
        """The newest that is intact and the run's own. A run in progress may prune it meanwhile."""
        problems: dict[int, str] = {}
        while untried := set(self.listed()) - set(problems):
            step = max(untried)
            try:
                loaded = read(step)
            except UnusableCheckpoint as error:
                problems[step] = str(error) if step in self.listed() else ""
                continue
            for problem in filter(None, problems.values()):
                log.warning("%s Passing over it.", problem)
            return step, loaded
        if not problems:
            raise UserError(f"{self.path.parent} has no checkpoint yet.")
        found = " ".join(list(filter(None, problems.values()))[:3])
        raise UserError(
            f"{self.path.parent} has no intact checkpoint of its own. {found} Restore one from a "
            "backup."
        )

    def set_aside_after(self, step: int) -> None:
        """The run's later ones are damaged, and must not push out those that replace them."""
        for later in self.listed():
            if later > step and not self._is_foreign(later):
                self._set_aside(later)

    def begin(self, step: int, number: int) -> bool:
        """Makes way for a save. Returns whether the disk could make the save's link."""
        check_lock(self.path)
        if os.path.lexists(self.path / str(step)):
            self._set_aside(step)
        self.path.mkdir(exist_ok=True)
        self._marker(step).touch()
        (self.path / str(step)).mkdir()
        try:
            self.link(step, number).symlink_to(str(step), target_is_directory=True)
        except OSError:  # as on exFAT, or on Windows
            return False
        return True

    def adopt(self, step: int, folder: Path) -> None:
        """Moves in a whole checkpoint of the run's that was kept elsewhere."""
        self.clear_unfinished()
        if os.path.lexists(self.path / str(step)):
            self._set_aside(step)
        self.path.mkdir(exist_ok=True)
        shutil.move(folder, self.path / str(step))

    def link(self, step: int, number: int) -> Path:
        return self.path / f".{step}.unfinished-{number}"

    def discard(self, step: int) -> None:
        """Frees the room of a save that failed. Its marker stays, for any write that is late."""
        check_lock(self.path)
        if self._is_unfinished(step):
            shutil.rmtree(self.path / str(step), ignore_errors=True)

    def clear_unfinished(self) -> None:
        """For the run's one writer, while it is not saving."""
        for marker in sorted(self.path.glob(".*.unfinished*"), reverse=True):  # Links come first.
            check_lock(self.path)
            if marker.is_symlink():
                marker.unlink()
            elif marker.is_dir():  # Orbax's own, or what was written after a link had gone
                shutil.rmtree(marker, ignore_errors=True)
            elif named := re.fullmatch(r"\.(\d+)\.unfinished", marker.name):
                step, folder = int(named[1]), self.path / named[1]
                if self._is_unfinished(step):
                    shutil.rmtree(folder, ignore_errors=True)
                if not (self._is_unfinished(step) and folder.exists()):  # Removing it may fail.
                    marker.unlink()

    def prune(self, keep: int | None, needed: Collection[int]) -> None:
        """Keeps the newest few, or all, and those needed. Only the run's own count, or go."""
        steps = self.own() if keep else []
        with orbax() as ocp:
            policies = ocp.training.preservation_policies
            describe = ocp.training.CheckpointMetadata
            wanted = [policies.LatestN(keep), policies.CustomSteps(list(needed))]
            verdicts = policies.AnyPreservationPolicy(wanted).should_preserve(
                [describe(step, self.path / str(step), metadata=None) for step in steps],
                context=policies.PreservationContext(),
            )
        for step, stays in zip(steps, verdicts, strict=True):
            if not stays and self.can_prune(step):
                check_lock(self.path)
                self._marker(step).touch()
                with suppress(FileNotFoundError, PermissionError):
                    (self.path / str(step) / COMMIT_FILE).unlink()
        self.clear_unfinished()

    def can_prune(self, step: int) -> bool:
        """People keep one by linking it from elsewhere, or by protecting it from writing.

        One of an earlier release may be a base, of which that release's LoRA runs kept no copy.
        """
        folder = self.path / str(step)
        is_protected = folder.is_symlink() or not folder.stat().st_mode & stat.S_IWUSR
        return not (is_protected or is_of_earlier_release(folder))

    def _marker(self, step: int) -> Path:
        return self.path / f".{step}.unfinished"

    def _is_unfinished(self, step: int) -> bool:
        return self._marker(step).is_file() and not (self.path / str(step) / COMMIT_FILE).exists()

    def _is_foreign(self, step: int) -> bool:
        try:
            self.manifest(step)
        except UserError as error:
            return isinstance(error, ForeignCheckpoint | NewerFormat)
        return False

    def _set_aside(self, step: int) -> None:
        kind = "foreign" if self._is_foreign(step) else "damaged"
        folder, aside = self.path / str(step), f"{step}.{kind}-{uuid.uuid4().hex[:6]}"
        check_lock(self.path)
        shutil.move(folder, self.path / aside)  # which copies, where a folder cannot be renamed
        log.warning("%s is now %s, so that the run can save that step.", folder, aside)
