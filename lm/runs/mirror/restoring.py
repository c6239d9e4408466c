"""Bringing a run back from its mirror, if its folder lacks it or is behind."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from lm.errors import UserError, log
from lm.files import sync
from lm.locks import locked, remove_if_empty
from lm.network.bucket_copies import download_missing
from lm.network.storage import DiskFolder, Outage, Storage
from lm.runs import kept
from lm.runs.checkpoints.manifest import UnusableCheckpoint, read_manifest, verify_copy
from lm.runs.folder import RunFolder
from lm.runs.mirror.contents import (
    BEST,
    LOGS,
    OUTCOME,
    SETTINGS,
    MirrorContents,
    checkpoint_folder,
    is_of_the_base,
    of_another_run,
)
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

_ARRIVING = ".lm-download"  # in the run's folder


class Restorer:
    """Every host calls it before they join. The first to lock the folder does the work."""

    def __init__(self, mirror: Storage):
        self.mirror = mirror
        self.damaged: set[int] = set()  # the mirror's steps that fail their checksums
        self.has_copied_the_run = False  # into a folder that had none

    def restore(self, run: RunFolder) -> None:
        if isinstance(self.mirror, DiskFolder):
            mirror, own = self.mirror.path.resolve(), run.path.resolve()
            if mirror.is_relative_to(own) or own.is_relative_to(mirror):
                raise UserError(f"--mirror must lie outside {run.path}, and must not hold it.")
        try:
            contents = MirrorContents.of(self.mirror)
            contents.check_is_free_or_a_run()
            if not self._newer_steps(contents, run):
                return
        except Outage as error:
            if run.has_begun():  # It trains on, and the uploads say if the mirror stays away.
                return
            raise Outage(
                f"{error} lm cannot tell whether the run has begun there. Try again later."
            ) from None
        with locked(run.path, wait=True):
            try:
                if steps := self._newer_steps(contents, run):
                    self._restore(contents, run, steps)
            finally:
                shutil.rmtree(run.path / _ARRIVING, ignore_errors=True)
                remove_if_empty(run.path)

    def _newer_steps(self, contents: MirrorContents, run: RunFolder) -> list[int]:
        if not contents.has_run:
            return []
        if not run.has_begun():
            return contents.steps
        if contents.steps and contents.run_id() != run.record().id:
            raise of_another_run(self.mirror, run)
        own = max(run.steps(), default=-1)
        return [step for step in contents.steps if step > own]

    def _restore(self, contents: MirrorContents, run: RunFolder, steps: list[int]) -> None:
        """The newest checkpoint is put in place last, so one that is interrupted is done again."""
        arriving, is_new = run.path / _ARRIVING, not run.has_begun()
        shutil.rmtree(arriving, ignore_errors=True)
        newest = next((s for s in reversed(steps) if self._fetch(contents, s, arriving)), None)
        if newest is None:
            if not is_new and run.steps():
                return
            raise UserError(f"{self.mirror} has no intact checkpoint. Restore one from a backup.")
        own = [] if is_new else run.steps()
        earlier = [step for step in _worth_having(contents) if step < newest and step not in own]
        wanted = [*(step for step in earlier if self._fetch(contents, step, arriving)), newest]
        own_files = [TOKENIZER_FILE, SETTINGS, *LOGS, BEST, OUTCOME]
        names = [*own_files, *filter(is_of_the_base, contents.files)]
        if newest != steps[-1]:  # It is the outcome of a later step.
            names.remove(OUTCOME)
        listed = {name: contents.files[name] for name in names if name in contents.files}
        download_missing(self.mirror, listed, arriving)

        for name in set(own_files) - listed.keys():
            (run.path / name).unlink(missing_ok=True)
        _move(listed, arriving, run.path)
        for step in wanted:
            run.checkpoints().adopt(step, arriving / checkpoint_folder(step))
        run.mark_saved()
        kept.drop_start(run)
        self.has_copied_the_run = is_new
        log.info("Restored step %d of %s from %s.", newest, run.path, self.mirror)

    def _fetch(self, contents: MirrorContents, step: int, arriving: Path) -> bool:
        """Whether it is intact."""
        name = checkpoint_folder(step)
        download_missing(self.mirror / name, contents.by_step[step], arriving / name)
        try:
            verify_copy(arriving / name, read_manifest(arriving / name))
        except UnusableCheckpoint as error:
            log.warning("%s Passing over it.", str(error).replace(str(arriving), str(self.mirror)))
            self.damaged.add(step)
            shutil.rmtree(arriving / name)
            return False
        return True


def _worth_having(contents: MirrorContents) -> list[int]:
    """The newest two, and those that outlasted pruning, as the best or the last good one did."""
    with contents.run() as run:
        keep = run.config(["checkpoint"]).checkpoint.keep
    steps, best = contents.steps, contents.best()
    spared = [] if keep == "all" else steps[:-keep]
    return sorted({*steps[-2:], *spared, *([best.step] if best else [])})


def _move(names: Iterable[str], source: Path, to: Path) -> None:
    for name in names:
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(to / name)
    sync(to)
