"""Uvicorn, set up to log nothing of a request, and to let running ones end when it is stopped."""

import asyncio
import signal
from collections.abc import Callable
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from lm.errors import log
from lm.serving import limits
from lm.serving.access import Access
from lm.serving.app import make_app
from lm.serving.listening import Listening
from lm.serving.service import Service


class Connection(H11Protocol):
    """Drops a client that stops reading. It would keep its place, and hold up a stop for ever."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Writing pauses as soon as any byte must wait.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._timer:
            self._timer.cancel()

    def _watch(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        elif unsent:
            self._timer = self.loop.call_later(limits.UNREAD_SECONDS, self._watch, unsent)


class Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access):
        config = uvicorn.Config(
            make_app(service, access),
            loop="asyncio",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",  # Its errors quote exceptions, and `Guard` reports ours.
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn would raise the signal again at the end, and so exit as if it had failed."""
        if self.should_exit:
            self.force_exit = sig == signal.SIGINT
        else:
            log.info("Stopping when the running requests end. Ctrl-C stops at once.")
            self.should_exit = True


def serve(
    service: Service, listening: Listening, key: str | None, ready: Callable[[], None]
) -> None:
    """Returns after SIGTERM or Ctrl-C. It calls `ready` once those would stop it gracefully."""
    server = Server(service, Access(listening.is_local, key))
    server.config.load()
    try:
        with server.capture_signals():
            ready()
            server.run([listening.socket])
    finally:
        service.close()
