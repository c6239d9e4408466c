"""Splitting a web address into a name that may be stored and shown, and secrets that may not.

Settings hold only the name. The whole address stays in this process's memory, for the download.
"""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from pydantic import AfterValidator

from lm.errors import UserError

HIDDEN = "***"
# No list of the names of secrets could be complete, so this lists the values that may be shown.
_HARMLESS = frozenset(
    {"alt", "config", "dl", "download", "export", "format", "inline", "lang", "language", "limit"}
    | {"offset", "page", "part", "raw", "ref", "rev", "revision", "shard", "split", "v", "version"}
)
# `Path` makes one slash of the two. A single letter before the colon is a Windows drive.
_SCHEME = r"[A-Za-z][\w+.-]+://?"
_HOST = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
JOINTS = re.compile(r"( and |, | \(\d+\)$)")
_whole_addresses: dict[str, str] = {}


def is_address(name: str) -> bool:
    return bool(re.match(_SCHEME, name)) and not re.match(r"hf:/(?!/)", name)


def without_secrets(name: str) -> str:
    """As in `https://***@host/x?part=1&token=***#5f0c2a91`. What is no address stays as it is.

    What is hidden may also choose the file, so the tag at the end tells such addresses apart.
    """
    if not is_address(name.strip()):
        return name
    scheme, login, place, query = _split(name.strip())
    whole, shown = _joined(scheme, login, place, query), _masked(name.strip())
    if shown == whole:
        return name.strip() if HIDDEN in shown else shown
    user = login.partition(":")[0]
    public = f"{shown}#{_tag(_joined(scheme, user, place, query))}"
    _whole_addresses[public] = _joined(scheme, quote(login, safe=":%"), place, query)
    return public


def local_output(name: str | Path, what: str) -> Path:
    """`Path` would take a bucket's address for a folder named `s3:`."""
    if re.match(r"[A-Za-z][\w+.-]+://|(?i:s3|gs):/", str(name)):
        raise UserError(
            f"{what} must be on a disk, and cannot be an address. Upload it afterwards."
        )
    return Path(name).expanduser()


def label_without_secrets(label: str) -> str:
    """Of a source's name in the metrics, which may join several, and may end in a number."""
    return "".join(map(without_secrets, JOINTS.split(label)))


# For stored records: earlier releases wrote whole addresses there.
SourceName = Annotated[str, AfterValidator(label_without_secrets)]


def with_secrets(name: str) -> str | None:
    """The address to ask for, or None if only an earlier command was given its secrets."""
    is_masked = HIDDEN in name and re.search(r"#[0-9a-f]{8}$", name)
    return _whole_addresses.get(name) if is_masked else name


def redact(text: str) -> str:
    """For a message that may quote an address which was given in place of something else."""

    def masked(found: re.Match[str]) -> str:
        address, mark, tag = found[0].partition("#") if HIDDEN in found[0] else (found[0], "", "")
        return _masked(address) + mark + tag if is_address(address) else found[0]

    return re.sub(rf"\b{_SCHEME}\S*[^\s.,;)']", masked, text)


def _masked(address: str) -> str:
    scheme, login, place, query = _split(address)
    fields = [_masked_field(field) for field in query.split("&") if field]
    return _joined(scheme, login and HIDDEN, place, "&".join(fields))


def _masked_field(field: str) -> str:
    key, _, value = field.partition("=")
    if not value.strip("="):  # A key alone may be the token, with base64's padding.
        return field if key.lower() in _HARMLESS else HIDDEN
    is_harmless = key.lower() in _HARMLESS and re.fullmatch(r"[\w./-]*", value)
    return field if is_harmless else f"{key}={HIDDEN}"


def _split(address: str) -> tuple[str, str, str, str]:
    """The scheme, the login, the host with its path, and the query. No server gets a fragment.

    `urlsplit` would take a password with a slash in it for the start of the path.
    """
    _, scheme, rest = re.split(f"({_SCHEME})", address, maxsplit=1)
    authority = re.split(r"[/?#]", rest)[0]
    is_plain = _HOST.fullmatch(authority.rpartition("@")[2])
    login = (authority if is_plain else rest).rpartition("@")[0]
    place, _, query = rest.removeprefix(f"{login}@").partition("#")[0].partition("?")
    return scheme.lower(), login, place, query


def _joined(scheme: str, login: str, place: str, query: str) -> str:
    address = f"{scheme}{login}@{place}" if login else scheme + place
    return f"{address}?{query}" if query else address


@cache
def _tag(address: str) -> str:
    """Short, and slow to compute, so that it is of little use in guessing a secret."""
    encoded = address.encode("utf-8", "surrogateescape")
    return hashlib.pbkdf2_hmac("sha256", encoded, b"lm", 50_000, dklen=4).hex()
