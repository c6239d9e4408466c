"""Fetching a file by its address, and the switch with which a dry run forbids all downloads."""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lm.config.addresses import HIDDEN, with_secrets, without_secrets
from lm.errors import UserError, log
from lm.files import cache_folder, digest
from lm.network.retries import DENIED_STATUSES, busy_answer, causes, patiently
from lm.runtime.progress import Activity

TIMEOUT_SECONDS = 30
_ADVICE = "Fetch it another way, and give the local file in its place, as in --data FILE."
_allowed = ContextVar("downloads_allowed", default=True)


class NotDownloaded(UserError):
    """Something that only a download could give, inside `no_downloads`."""


def no_downloads() -> AbstractContextManager[None]:
    return _allowing(False)


def even_in_a_dry_run() -> AbstractContextManager[None]:
    """For a few small files without which a plan would be wrong."""
    return _allowing(True)


@contextmanager
def _allowing(is_allowed: bool) -> Iterator[None]:
    token = _allowed.set(is_allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def require_permission(wanted: str) -> None:
    if not _allowed.get():
        raise NotDownloaded(f"{wanted} is not cached, and a dry run downloads nothing.")


def download(url: str, advice: str = _ADVICE) -> Path:
    """Fetches a file once. Error pages and short bodies are refused, and never cached."""
    url = without_secrets(url)
    try:
        name = Path(urlsplit(url).path).name or "download"
    except ValueError as error:
        raise UserError(f"{url} is no valid address: {error}.") from None
    path = cache_folder("downloads") / digest(url)[:16] / name
    if path.exists() and path.stat().st_size:
        return path
    require_permission(url)
    if (whole_address := with_secrets(url)) is None:
        raise UserError(
            f"{url} must be downloaded again, and lm never stores the secrets that {HIDDEN} stands "
            "for. Give the whole address again, as with --data."
        )
    path.unlink(missing_ok=True)
    import pooch

    def refuse_pages(response: Any, **_: object) -> None:
        is_page = response.headers.get("Content-Type", "").startswith("text/html")
        if is_page and response.status_code == HTTPStatus.OK and ".htm" not in name:
            raise OSError(errno.EBADMSG, "the server sent a web page, not the file")

    log.info("Downloading %s", url)
    pooch.get_logger().setLevel("WARNING")
    options = {"chunk_size": 1 << 20, "timeout": TIMEOUT_SECONDS}
    downloader = pooch.HTTPDownloader(hooks={"response": refuse_pages}, **options)
    request = partial(pooch.retrieve, whole_address, None, name, path.parent, downloader=downloader)
    try:
        with Activity(f"downloading {name}"):
            patiently(request, "The server")
        return path
    except (OSError, ValueError) as error:
        problem = _explain(error, advice)
    # Raised out here, it has no link to the library's error, which quotes the whole address.
    raise UserError(f"Could not download {url} {problem}")


def _explain(error: Exception, advice: str) -> str:
    """What went wrong and what to do, in words that quote no address."""
    if (busy := busy_answer(error)) is not None:
        return f"(the server is busy: HTTP {busy.status_code}). Run the same command again later."
    if (answer := getattr(error, "response", None)) is not None:
        if answer.status_code in DENIED_STATUSES:
            advice = f"Check its password or token, which may have expired. {advice}"
        return f"(HTTP {answer.status_code}). {advice}"
    *_, first = causes(error)
    return f"({getattr(first, 'strerror', None) or type(first).__name__}). {advice}"
