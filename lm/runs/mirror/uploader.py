"""Keeping a mirror up to date from a thread, through any outage, while the run trains."""

import threading
import time
from typing import Self

from lm.errors import UserError, log
from lm.locks import LostLock
from lm.runs.mirror.writer import MirrorRefused, MirrorWriter
from lm.runtime.progress import duration

FIRST_WAIT_SECONDS = 1
LONGEST_WAIT_SECONDS = 30
SECONDS_BETWEEN_WARNINGS = 600


class Uploader:
    def __init__(self, writer: MirrorWriter):
        self._writer = writer
        self._changed = threading.Condition()
        self._asked = self._done = 0  # updates
        self._good_step: int | None = None
        self._is_closed = False
        self._fatal: BaseException | None = None
        self.problem: Exception | None = None  # of the last try, if it failed
        self._failing_since = self._warned_at = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_updating, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = self._writer.is_closed = True
            self._changed.notify_all()

    def request(self, good_step: int | None = None) -> None:
        """Any thread may call it, once the run's folder has changed."""
        with self._changed:
            self._asked += 1
            if good_step is not None:
                self._good_step = good_step
            self._changed.notify_all()

    def check(self) -> None:
        """Raises an error that no later try would mend."""
        if self._fatal:
            raise self._fatal

    def has_caught_up(self, seconds: float) -> bool:
        """It waits for that, for so long at most."""
        with self._changed:
            self._changed.wait_for(lambda: self._done == self._asked or self._fatal, seconds)
        self.check()
        return self._done == self._asked

    @property
    def seconds_failing(self) -> float:
        """A long upload that is getting on has not failed, though an earlier try did."""
        since = max(self._failing_since, self._writer.last_upload)
        return time.monotonic() - since if self.problem else 0

    def _keep_updating(self) -> None:
        wait = FIRST_WAIT_SECONDS
        while not self._fatal:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._done < self._asked)
                if self._is_closed:
                    return
                asked = self._asked
            has_updated = self._update()
            with self._changed:
                if has_updated:
                    self._done, wait = asked, FIRST_WAIT_SECONDS
                self._changed.notify_all()
                if not has_updated:
                    self._changed.wait_for(lambda: self._is_closed, wait)
                    wait = min(2 * wait, LONGEST_WAIT_SECONDS)

    def _update(self) -> bool:
        try:
            self._writer.update(self._good_step)
        except (MirrorRefused, LostLock) as error:
            self._fatal = error
        except (UserError, OSError) as error:  # Credentials that have expired may be renewed too.
            self._note_failure(error)
        except BaseException as error:
            self._fatal = error
        else:
            if self.problem:
                log.info("Uploads to %s work again.", self._writer.mirror)
            self.problem = None
            return True
        return False

    def _note_failure(self, error: Exception) -> None:
        now, is_first = time.monotonic(), self.problem is None
        if is_first:
            self._failing_since = now
        self.problem = error
        if (is_first or now - self._warned_at > SECONDS_BETWEEN_WARNINGS) and not self._is_closed:
            self._warned_at = now
            since = "" if is_first else f", since {duration(now - self._failing_since)} ago"
            log.warning("Warning: the mirror is behind%s, and lm keeps trying. %s", since, error)
