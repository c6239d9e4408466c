"""Who may use the server: programs on this machine, its own page, and whoever has the key."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from lm.serving.errors import ApiError
from lm.serving.listening import is_loopback


@dataclass(frozen=True)
class Access:
    is_local: bool = True  # whether it listens on loopback alone. If not, there is a key.
    key: str | None = field(default=None, repr=False)

    def check_site(self, headers: Mapping[str, str]) -> None:
        """A browser sends another site's requests to us too, and says so in these two headers.

        A site that points its own name at this machine has a matching Origin, but a foreign Host.
        """
        host = headers.get("host", "").lower()
        if self.is_local and not is_loopback(_name_in(host)):
            raise ApiError(
                "This server answers only to localhost or a loopback address, and the request's "
                "Host is another name.",
                status=403,
            )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise ApiError("The request's Origin is another site, which is refused.", status=403)

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self.key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), self.key.encode())
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(
                "This server needs its API key, in the header `Authorization: Bearer KEY`.",
                status=401,
                code="invalid_api_key",
            )


def _name_in(host: str) -> str:
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == host and "@" not in host else ""
