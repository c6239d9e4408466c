"""What training does about its mirror. The first host uploads, and all wait for the last save."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import jax

from lm.errors import UserError, log
from lm.network.storage import Outage, Storage
from lm.runs.folder import RunFolder
from lm.runs.mirror.restoring import Restorer
from lm.runs.mirror.uploader import Uploader
from lm.runs.mirror.writer import MirrorWriter
from lm.runtime import hosts
from lm.runtime.progress import Activity, duration
from lm.training.control.divergence import Diverged
from lm.training.setup.resume import DifferentRun

# A rented machine costs money while it waits, and a bucket is seldom away for so long.
SECONDS_OF_PATIENCE = 3600
POLL_SECONDS = 0.2


class Mirroring:
    """This base class does nothing, and serves a run with no mirror. All hosts call it alike."""

    def restore(self, run: RunFolder) -> None:
        """Before the run's settings are read."""

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Around the checks of whether the command is the run's own."""
        yield

    @contextmanager
    def uploading(self, run: RunFolder) -> Iterator[None]:
        """Around the training, under the run's lock."""
        yield

    def note_change(self, good_step: int | None) -> None:
        """After a save or a pruning, from any thread of the first host."""

    def check(self) -> None:
        """Raises an error that must stop the run."""

    def wait(self) -> None:
        """Until the mirror has all that is saved."""


NO_MIRROR = Mirroring()


class ToMirror(Mirroring):
    def __init__(self, mirror: Storage):
        self._mirror = mirror
        self._restorer = Restorer(mirror)
        self._uploader: Uploader | None = None

    def restore(self, run: RunFolder) -> None:
        self._restorer.restore(run)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except DifferentRun as error:
            if not self._restorer.has_copied_the_run:
                raise
            raise DifferentRun(
                f"{error} That run was copied from {self._mirror}, so a new one also needs another "
                "--mirror."
            ) from None

    @contextmanager
    def uploading(self, run: RunFolder) -> Iterator[None]:
        with ExitStack() as stack:
            with hosts.together():
                if hosts.is_first():
                    writer = MirrorWriter(self._mirror, run, self._restorer.damaged)
                    with suppress(Outage):  # The uploader tries again.
                        writer.claim()
                    self._uploader = stack.enter_context(Uploader(writer))
                    self._uploader.request()
            try:
                yield
            except UserError as error:
                if jax.process_count() == 1 or isinstance(error, hosts.HostFailed | Diverged):
                    try:
                        self.wait()
                    except UserError as second:
                        if str(second) not in str(error):
                            log.warning("Warning: %s", second)
                raise
            self.wait()

    def note_change(self, good_step: int | None) -> None:
        if self._uploader:
            self._uploader.request(good_step)

    def check(self) -> None:
        if self._uploader:
            self._uploader.check()

    def wait(self) -> None:
        """Hosts keep asking each other, since one long collective would time out."""
        self.note_change(None)
        began = time.monotonic()
        with Activity(f"uploading to {self._mirror}"), hosts.together():
            while not hosts.gather(self._has_caught_up(time.monotonic() - began)).all():
                pass
        log.info("The last save is in %s.", self._mirror)

    def _has_caught_up(self, waited: float) -> bool:
        if not (uploader := self._uploader):
            return True
        if uploader.has_caught_up(POLL_SECONDS):
            return True
        if min(waited, uploader.seconds_failing) > SECONDS_OF_PATIENCE:
            raise UserError(
                f"The last save is not in {self._mirror}, after {duration(SECONDS_OF_PATIENCE)} of "
                f"trying. {uploader.problem} Keep this disk. The same command uploads it."
            )
        return False
