"""`s3://` and `gs://`, through fsspec, whose clients find credentials in the usual places."""

import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lm.config.addresses import is_address, redact
from lm.errors import UserError
from lm.extras import require_scale
from lm.files import full_path
from lm.network.downloads import require_permission
from lm.network.retries import DENIED_STATUSES
from lm.network.storage import Absent, ByteRange, DiskFolder, Listed, Outage, Storage

REQUESTS_AT_ONCE = 16
_CLIENTS = {"s3": "s3fs", "gs": "gcsfs"}
# `Path` makes one slash of the two.
_ADDRESS = re.compile(r"(?is)(s3|gs)://?([^/]*)(.*)")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_WHERE_CREDENTIALS_ARE = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, ~/.aws, or the machine's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, gcloud's login, or the machine's service account",
}


class Denied(UserError):
    """The bucket refused the credentials, or there were none."""


def is_bucket(name: object) -> bool:
    return bool(_ADDRESS.match(str(name)))


def storage_at(name: str | Path, option: str) -> Storage:
    """A bucket, or a folder. `option` is the one that named it."""
    if is_bucket(name):
        return Bucket.at(name)
    if is_address(str(name)) or not str(name):
        raise UserError(
            f"{option} takes a folder, or an address that starts with s3:// or gs://, not "
            f"{redact(str(name)) or 'an empty name'}."
        )
    return DiskFolder(full_path(name))


@dataclass(frozen=True)
class Bucket(Storage):
    scheme: str
    root: str  # the bucket's name, and the folders within it

    @staticmethod
    def at(address: str | Path) -> "Bucket":
        found = _ADDRESS.fullmatch(str(address))
        assert found is not None
        scheme, name, inside = found[1].lower(), found[2], found[3].rstrip("/")
        if "@" in name or ":" in name:  # It is not quoted, since a secret may hold a slash.
            raise UserError(
                f"An address that starts with {scheme}:// takes no login. lm finds credentials in "
                f"{_WHERE_CREDENTIALS_ARE[scheme]}."
            )
        if not re.fullmatch(r"[\w.-]+", name):
            raise UserError(f"{redact(str(address))} should look like {scheme}://BUCKET/FOLDER.")
        require_scale("A bucket", _CLIENTS[scheme])
        return Bucket(scheme, name + inside)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.root}"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.scheme, self._path(name))

    @property
    def name(self) -> str:
        return self.root.rpartition("/")[2]

    @property
    def parent(self) -> "Bucket":
        return Bucket(self.scheme, self.root.rpartition("/")[0] or self.root)

    def listing(self) -> dict[str, Listed]:
        """If its address is that of a file, the name of that one is empty."""
        with self._client("") as client:
            found = client.find(self.root, detail=True)
        listed = {}
        for path, info in found.items():
            name = path.removeprefix(self.root).removeprefix("/")
            if info["type"] != "file" or path.endswith("/"):  # Some tools mark folders so.
                continue
            if name and not set(re.split(r"[/\\]", name)).isdisjoint(("", ".", "..")):
                raise UserError(
                    f"{self} holds a file named {name}, which no disk could. Rename it."
                )
            version = info.get("ETag") or info.get("md5Hash") or info.get("etag") or info["mtime"]
            listed[name] = Listed(info["size"], str(version))
        return listed

    def read(self, name: str) -> bytes:
        with self._client(name) as client:
            return bytes(client.cat_file(self._path(name)))

    def read_present(self, names: Sequence[str]) -> dict[str, bytes]:
        def if_present(name: str) -> bytes | None:
            with suppress(Absent):
                return self.read(name)
            return None

        self._connect()
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            found = zip(names, pool.map(if_present, names), strict=True)
            return {name: data for name, data in found if data is not None}

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        def read(wanted: ByteRange) -> bytes:
            with self._client(wanted.name) as client:
                path = self._path(wanted.name)
                return bytes(client.cat_file(path, start=wanted.start, end=wanted.stop))

        self._connect()
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(read, ranges))

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="lm-") as folder:
            self.download(name, path := Path(folder, "file"))
            yield path

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="lm-") as folder:
            yield (path := Path(folder, "file"))
            self.upload(path, name)

    def download(self, name: str, path: Path) -> None:
        path.touch()  # so that a folder which cannot be written is not taken for a refusal
        with self._client(name) as client:
            client.get_file(self._path(name), str(path))

    def upload(self, path: Path, name: str) -> None:
        with self._client("") as client:
            client.put_file(str(path), self._path(name))

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with suppress(Absent), self._client(name) as client:
                client.rm_file(self._path(name))

        self._connect()
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(remove, names))

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _connect(self) -> None:
        """Before a pool of threads, which would each make a client, and not know of a dry run."""
        with self._client(""):
            pass

    @contextmanager
    def _client(self, name: str) -> Iterator[Any]:
        """Its errors become ones that name the cause, and that have no link to a credential."""
        import fsspec

        require_permission(str(self))
        try:
            # Other machines write there too, so no listing may be remembered.
            yield fsspec.filesystem(self.scheme, use_listings_cache=False)
            return
        except Exception as error:  # Each client has errors of its own.
            if getattr(error, "errno", None) in _NO_ROOM:
                raise
            problem = self._explained(error, name)
        raise problem

    def _explained(self, error: Exception, name: str) -> UserError:
        if isinstance(error, FileNotFoundError):
            if name:
                return Absent(f"{self / name} is missing.")
            return Absent(f"There is no bucket {self.root.partition('/')[0]}. Create it first.")
        gist = " ".join(str(error).split()) or type(error).__name__
        for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
            gist = gist.replace(secret, "***")
        gist = redact(gist).removesuffix(".")[:200]
        is_refused = isinstance(error, PermissionError) or gist.startswith("Forbidden")
        is_refused |= getattr(error, "code", None) in DENIED_STATUSES
        if is_refused or "Credential" in type(error).__name__:
            return Denied(
                f"Access to {self} was refused ({gist}). lm finds credentials in "
                f"{_WHERE_CREDENTIALS_ARE[self.scheme]}."
            )
        return Outage(f"Could not reach {self} ({gist}).")
