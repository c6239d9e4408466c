"""A run's checkpoints: which are its own, which is the newest that opens, and which may go.

A save writes straight into `STEP/`. While it does, and while an old checkpoint is removed, the file
`.STEP.unfinished` stands beside it. So lm can tell its own leftovers from anything else.
"""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from lm.errors import UserError, log
from lm.records import NewerFormat
from lm.storage.checkpoints.library import orbax
from lm.storage.checkpoints.load import Loaded, load_checkpoint
from lm.storage.checkpoints.manifest import Manifest, UnusableCheckpoint, read_manifest
from lm.storage.placement import Placement

COMMIT_FILE = "commit_success.txt"  # Orbax writes it last.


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
        self._check(step, manifest := read_manifest(self.path / str(step)))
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
            self.path / str(step), partial(self.manifest, step), groups, placement
        )

    def load_newest(
        self, groups: Sequence[str], placement: Placement | None = None
    ) -> tuple[int, Loaded]:
        """The newest that is intact and the run's own. A run in progress may prune it meanwhile."""
        problems: dict[int, str] = {}
        while untried := set(self.listed()) - set(problems):
            try:
                loaded = self.load(step := max(untried), groups, placement)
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

    def begin(self, step: int) -> None:
        """Makes way for a save."""
        if os.path.lexists(self.path / str(step)):
            self._set_aside(step)
        self.path.mkdir(exist_ok=True)
        self._marker(step).touch()

    def discard(self, step: int) -> None:
        """Frees the room of a save that failed. Its marker stays, for any write that is late."""
        if self._is_unfinished(step):
            shutil.rmtree(self.path / str(step), ignore_errors=True)

    def clear_unfinished(self) -> None:
        """For the run's one writer, while it is not saving."""
        for marker in self.path.glob(".*.unfinished*"):
            if marker.is_dir():  # Format 1 was written in such a folder, and then renamed.
                shutil.rmtree(marker, ignore_errors=True)
            elif named := re.fullmatch(r"\.(\d+)\.unfinished", marker.name):
                if self._is_unfinished(int(named[1])):
                    shutil.rmtree(self.path / named[1], ignore_errors=True)
                if not (self._is_unfinished(int(named[1])) and (self.path / named[1]).exists()):
                    marker.unlink()

    def prune(self, keep: int | None, best: int | None) -> None:
        """Keeps the newest few, or all, and the best. Only the run's own count, or are removed."""
        steps = self.own() if keep else []
        with orbax() as ocp:
            policies, describe = ocp.training.preservation_policies, ocp.training.CheckpointMetadata
            wanted = [policies.LatestN(keep), policies.CustomSteps([] if best is None else [best])]
            verdicts = policies.AnyPreservationPolicy(wanted).should_preserve(
                [describe(step, self.path / str(step), metadata=None) for step in steps],
                context=policies.PreservationContext(),
            )
        for step, stays in zip(steps, verdicts, strict=True):
            folder = self.path / str(step)
            # People keep one by linking it from elsewhere, or by protecting it from writing.
            if not stays and not folder.is_symlink() and folder.stat().st_mode & stat.S_IWUSR:
                self._marker(step).touch()
                with suppress(FileNotFoundError, PermissionError):
                    (folder / COMMIT_FILE).unlink()
        self.clear_unfinished()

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
        shutil.move(folder, self.path / aside)  # which copies, where a folder cannot be renamed
        log.warning("%s is now %s, so that the run can save that step.", folder, aside)
