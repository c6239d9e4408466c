"""Asking a busy server again."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lm.errors import log

T = TypeVar("T")

BUSY_STATUSES = (429, 502, 503, 504)
DENIED_STATUSES = (401, 403)  # Asking again would not help.
WAITS_SECONDS = (1, 2, 4, 8, 16)
# No wait goes beyond this. The hub's client makes tries of its own, which count towards it.
PATIENCE_SECONDS = 60


def patiently(request: Callable[[], T], server: str) -> T:
    """The last error is passed on, so that the caller can say what was being read."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    for usual_wait in WAITS_SECONDS:
        try:
            return request()
        except Exception as error:
            if (answer := busy_answer(error)) is None:
                raise
            asked = answer.headers.get("Retry-After", "")
            wait = int(asked) if asked.isdecimal() else usual_wait
            if time.monotonic() + wait > deadline:
                raise
            log.info(
                "%s is busy (HTTP %d). Trying again in %d s.", server, answer.status_code, wait
            )
        time.sleep(wait)
    return request()


def busy_answer(error: BaseException) -> Any:
    """The HTTP response behind an error, if it says to come back later."""
    for cause in causes(error):
        answer = getattr(cause, "response", None)
        if getattr(answer, "status_code", None) in BUSY_STATUSES:
            return answer
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """An error, and then each one that led to it."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        yield cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
