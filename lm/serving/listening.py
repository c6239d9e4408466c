"""The socket. It is opened before the model is read, so a bad address is refused at once."""

import errno
import ipaddress
import socket
from typing import NamedTuple

from lm.errors import UserError

KEY_VARIABLE = "LM_API_KEY"


class Listening(NamedTuple):
    socket: socket.socket
    is_local: bool

    @property
    def url(self) -> str:
        host, port, *_ = self.socket.getsockname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(host: str, port: int, key: str | None) -> Listening:
    """Any address but loopback needs a key."""
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise UserError("An API key is one or more ASCII letters, digits or signs, with no space.")
    host = host.removeprefix("[").removesuffix("]")
    is_local = is_loopback(host)
    if not is_local and key is None:
        raise UserError(
            f"{host!r} is not a loopback address, so others could use the model there. Set "
            f"{KEY_VARIABLE} or give --api-key, or leave out --host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    address = "127.0.0.1" if host == "localhost" else host
    try:
        opened = socket.create_server((address, port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is in use. Give another --port, or --port 0 for any free one."
            ) from None
        raise UserError(f"lm cannot listen on {host!r}: {error}.") from None
    # Its connections inherit this. Without it, a token could wait 40 ms for the one before it.
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Listening(opened, is_local)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
