"""Fetching a file by its address, and the switch with which a dry run forbids all downloads."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lm.errors import UserError, log
from lm.files import cache_folder, digest
from lm.runtime.progress import Activity

TIMEOUT_SECONDS = 30
_allowed = ContextVar("downloads_allowed", default=True)


class NotDownloaded(UserError):
    """Something that only a download could give, inside `no_downloads`."""


@contextmanager
def no_downloads() -> Iterator[None]:
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def require_permission(wanted: str) -> None:
    if not _allowed.get():
        raise NotDownloaded(f"{wanted} is not cached, and a dry run downloads nothing.")


def download(url: str) -> Path:
    """Fetches a file once. Error pages and short bodies are refused, and never cached."""
    name = Path(urlsplit(url).path).name or "download"
    path = cache_folder("downloads") / digest(url)[:16] / name
    if path.exists() and path.stat().st_size:
        return path
    require_permission(url)
    path.unlink(missing_ok=True)
    import pooch

    def refuse_pages(response: Any, **_: object) -> None:
        is_page = response.headers.get("Content-Type", "").startswith("text/html")
        if is_page and response.status_code == 200 and ".htm" not in name:
            raise OSError("the server sent a web page, not the file")

    log.info("Downloading %s", url)
    pooch.get_logger().setLevel("WARNING")
    options = {"chunk_size": 1 << 20, "timeout": TIMEOUT_SECONDS}
    downloader = pooch.HTTPDownloader(hooks={"response": refuse_pages}, **options)
    try:
        with Activity(f"downloading {name}"):
            pooch.retrieve(url, None, name, path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not download {url} ({error!s:.200}). Fetch it another way, and give the local "
            "file in its place, as in --data FILE."
        ) from None
    return path
