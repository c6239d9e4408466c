"""Bringing a mirror up to date with its run, in an order that a kill at any point cannot spoil."""

import json
import math
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from lm.config.rules import Rule
from lm.config.schema import rule_of
from lm.errors import UserError, log
from lm.files import read_json
from lm.network.storage import DiskFolder, Listed, Storage, transfer_each
from lm.runs import kept
from lm.runs.checkpoints.manifest import MANIFEST, UnusableCheckpoint, verify_copy
from lm.runs.folder import RunFolder
from lm.runs.mirror.contents import (
    BEST,
    LOGS,
    OUTCOME,
    SETTINGS,
    WRITER,
    MirrorContents,
    checkpoint_folder,
    of_another_run,
)
from lm.runs.record import FORMAT_VERSION, Best
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE

_LEAVING = ".lm-upload"  # in the run's folder


class MirrorRefused(UserError):
    """The mirror is not this command's to write, however long it waits."""


class MirrorWriter:
    """For the holder of the run's lock."""

    def __init__(self, mirror: Storage, run: RunFolder, damaged: Collection[int]):
        """`damaged` has the mirror's steps that have failed their checksums."""
        self.mirror, self._run, self._damaged = mirror, run, set(damaged)
        self.last_upload = -math.inf  # the time at which a checkpoint's file last arrived
        self.is_closed = False  # The run's lock is about to go.
        self._damaged_here: set[int] = set()
        self._first_step = max(run.steps(), default=0)
        self._name = json.dumps({"format_version": FORMAT_VERSION, "writer": uuid.uuid4().hex})
        self._has_claimed = False
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each of the run's files
        self._sent_best: Best | None = None

    def claim(self) -> None:
        """A command that wrote there before, and is still running, stops at its next upload."""
        contents = MirrorContents.of(self.mirror)
        try:
            contents.check_is_free_or_a_run()
        except UserError as error:
            raise MirrorRefused(str(error)) from None
        is_new = not contents.has_run or contents.run_id() != self._run.record().id
        if is_new and contents.has_run and not self._is_an_earlier_try(contents):
            raise MirrorRefused(str(of_another_run(self.mirror, self._run)))
        if (newest := max(self._whole(contents), default=0)) > self._first_step:
            raise MirrorRefused(
                f"{self.mirror} has step {newest}, and this command began at {self._first_step}. "
                "If no other machine is training the run, repeat the command, which goes on from "
                "the later of the two."
            )
        for leftover in self._run.path.glob(f"{_LEAVING}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        self.mirror.write(WRITER, self._name.encode())
        if is_new:
            self._send(TOKENIZER_FILE)
            # Until a checkpoint arrives, the same command on an empty disk may start anew.
            settings = read_json(self._run.settings) | {"has_saved": False}
            self.mirror.write(SETTINGS, json.dumps(settings, indent=2).encode())
        self._has_claimed = True

    def update(self, good_step: int | None) -> None:
        """`good_step` is the last whose weights are known to be good."""
        if not self._has_claimed:
            self.claim()
        self._check_claim()
        contents = MirrorContents.of(self.mirror)
        if not self._run.outcome_file.exists() and OUTCOME in contents.files:
            self.mirror.remove([OUTCOME])
        self._send_base(contents)
        while self._send_next(contents):
            contents = self._prune(good_step)
        if self._whole(contents):
            for name in (*LOGS, SETTINGS, OUTCOME):
                self._send(name)
        self._prune(good_step)

    def _is_an_earlier_try(self, contents: MirrorContents) -> bool:
        """Whether the same command began there, and lost its disk before its first save."""

        def command(run: RunFolder) -> object:
            record, settings = run.record(), run.config().flat()
            keys = [key for key in record.request.keys if key in settings]
            asked = {key: settings[key] for key in keys if rule_of(key) is not Rule.PER_LAUNCH}
            return record.request.preset, asked, record.corpus.get("fingerprint")

        with contents.run() as theirs:
            has_saved = contents.steps or theirs.record().has_saved
            return not has_saved and command(theirs) == command(self._run)

    def _send_next(self, contents: MirrorContents) -> bool:
        """Sends the checkpoint that matters most. Returns whether the mirror lacked any.

        The best goes first, since a run that resumed from a later one would never know of it.
        """
        steps, best = self._run.steps(), self._run.best()
        order = [*([best.step] if best else []), *reversed(steps)]
        lacking = [step for step in order if not self._has(contents, step)]
        step = next((step for step in lacking if step not in self._damaged_here), None)
        if best and best.step not in lacking and best != self._sent_best:
            self._check_claim()
            record = {"format_version": FORMAT_VERSION} | best.model_dump()
            self.mirror.write(BEST, json.dumps(record, indent=2).encode())
            self._sent_best = best
        if step is None:
            if steps and steps[-1] in set(lacking) - set(self._whole(contents)):
                raise UserError(f"{self._run.checkpoint(steps[-1])} is damaged.")
            return False
        with self._snapshot(step) as (folder, names):
            if names:
                for name in LOGS:  # They must reach as far as any checkpoint that is there.
                    self._send(name)
                self._send_checkpoint(folder, names, step, contents)
                self._send(SETTINGS)
        return True

    def _has(self, contents: MirrorContents, step: int) -> bool:
        """Orbax names its files at random, so their names and sizes tell one save from another."""
        whole = self._whole(contents)
        if step not in whole:
            return False
        own = _sizes(DiskFolder(self._run.checkpoint(step)).listing())
        # Another save of that step does not take the place of the only whole copy.
        return own.items() <= _sizes(contents.by_step[step]).items() or whole == [step]

    def _whole(self, contents: MirrorContents) -> list[int]:
        return [step for step in contents.steps if step not in self._damaged]

    @contextmanager
    def _snapshot(self, step: int) -> Iterator[tuple[Path, list[str]]]:
        """Links to a checkpoint's files, which outlast its pruning, and their names.

        There are none if it is gone already, or is damaged.
        """
        source = self._run.checkpoint(step)
        folder = self._run.path / f"{_LEAVING}-{uuid.uuid4().hex[:8]}"
        try:
            names = list(DiskFolder(source).listing())
            try:
                for name in names:
                    kept.link_or_copy(source / name, folder / name)
                manifest = self._run.checkpoints().manifest_if_kept(step)
                verify_copy(folder, manifest)
            except (FileNotFoundError, UnusableCheckpoint):
                names = []
                if step in self._run.steps():
                    log.warning("Warning: %s is damaged, so it is not uploaded.", source)
                    self._damaged_here.add(step)
            yield folder, names
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _send_checkpoint(
        self, folder: Path, names: list[str], step: int, contents: MirrorContents
    ) -> None:
        def send(name: str) -> None:
            self._check_claim()
            (self.mirror / checkpoint_folder(step)).upload(folder / name, name)
            self.last_upload = time.monotonic()

        self._remove(step, contents.by_step.get(step, {}))
        transfer_each(send, [name for name in names if name != MANIFEST])
        send(MANIFEST)
        self._damaged.discard(step)

    def _send_base(self, contents: MirrorContents) -> None:
        there = _sizes(contents.files)
        for name, file in DiskFolder(self._run.path / kept.BASE).listing().items():
            if there.get(full := f"{kept.BASE}/{name}") != file.size:
                self.mirror.upload(self._run.path / full, full)

    def _send(self, name: str) -> None:
        """One of the run's own files, if it has changed. A log may grow meanwhile."""
        path = self._run.path / name
        if not path.exists():
            return
        state = path.stat().st_size, path.stat().st_mtime_ns
        if self._sent.get(name) != state:
            if self._has_claimed:
                self._check_claim()
            with self.mirror.writing(name) as copy:
                shutil.copyfile(path, copy)
            self._sent[name] = state

    def _prune(self, good_step: int | None) -> MirrorContents:
        """By the run's rules, and not by its folder, which a new machine fills only in part.

        Returns what is left.
        """
        contents = MirrorContents.of(self.mirror)
        whole, keep = self._whole(contents), self._run.config().checkpoint.keep
        needed = {*(whole if keep == "all" else whole[-keep:]), *self._run.steps()}
        if best := contents.best():
            needed.add(best.step)
        if good_step is not None:
            needed.update([step for step in whole if step <= good_step][-1:])
        unwanted = [s for s in contents.by_step if s not in needed and s < max(whole, default=0)]
        for step in unwanted:
            self._remove(step, contents.by_step[step])
        return MirrorContents.of(self.mirror) if unwanted else contents

    def _remove(self, step: int, names: Collection[str]) -> None:
        if names:
            self._check_claim()
            for group in ([MANIFEST], names):  # It stops counting before it loses any array.
                self.mirror.remove(f"{checkpoint_folder(step)}/{name}" for name in group)

    def _check_claim(self) -> None:
        """A mirror whose disk is no longer mounted lacks the file, and is not written to."""
        if self.is_closed:
            raise MirrorRefused("The command has ended.")
        if self.mirror.read(WRITER).decode(errors="replace") != self._name:
            raise MirrorRefused(
                f"Another command has taken over {self.mirror}, so this one has stopped. Its "
                f"checkpoints are still in {self._run.path}."
            )


def _sizes(files: Mapping[str, Listed]) -> dict[str, int]:
    return {name: file.size for name, file in files.items()}
