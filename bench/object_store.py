"""A real S3 server on loopback, SeaweedFS, behind a gate that can cut it off.

It runs only in a network namespace with no way out, as under `unshare -rn`, since a bucket's client
may ask a cloud's metadata address for credentials.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import socketserver
import struct
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
BUCKET = "corpora"
KEY_ID, SECRET = "DUMMYKEYID0123456789", "dummy/secret+0123456789abcdefghijklmnopq"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def is_cut_off() -> bool:
    """Whether loopback is the only network. If so, it is brought up."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        return False
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return True


def weed_program() -> str | None:
    own = Path(__file__).parent.parent / ".venv-seaweedfs" / "bin" / "weed"
    return str(own) if own.exists() else shutil.which("weed")


def wait_until(is_so: Callable[[], object], what: str, seconds: float = 90) -> None:
    deadline = time.monotonic() + seconds
    while not is_so():
        if time.monotonic() > deadline:
            raise TimeoutError(f"After {seconds:g} s, still waiting for {what}.")
        time.sleep(0.02)


@contextmanager
def daemon(command: Sequence[object], log: Path, environment: Mapping[str, str]) -> Iterator[None]:
    """It ends with the block, as do the processes that it has started."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **environment},
            cwd=log.parent,
            start_new_session=True,
        )
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Gate(socketserver.ThreadingTCPServer):
    """It passes each connection on to the server, unless it is shut."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int):
        super().__init__((LOOPBACK, 0), _Passage)
        self.port = port
        self.is_open = True
        self.on_request: Callable[[str], None] = lambda line: None  # such as "PUT /bucket/name"

    def environment(self) -> dict[str, str]:
        """For a client: dummy credentials, and no other place to look for any."""
        return {
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{self.server_address[1]}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": LOOPBACK,
        }

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients get killed."""


class _Passage(socketserver.BaseRequestHandler):
    server: Gate

    def handle(self) -> None:
        with socket.create_connection((LOOPBACK, self.server.port)) as upstream:
            threading.Thread(target=self._copy, args=(upstream, self.request), daemon=True).start()
            self._copy(self.request, upstream)

    def _copy(self, source: socket.socket, to: socket.socket) -> None:
        with suppress(OSError):
            to.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                if data.startswith((b"GET /", b"PUT /", b"POST /", b"DELETE /", b"HEAD /")):
                    self.server.on_request(data.partition(b" HTTP/")[0].decode())
                if not self.server.is_open:
                    break
                to.sendall(data)
        for end in (source, to):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextmanager
def s3_server(folder: Path, first_port: int) -> Iterator[Gate]:
    """It has the bucket `BUCKET`, and takes four ports, and the four that are 10,000 higher.

    Two servers need different ports even in two namespaces, since they name sockets in /tmp so.
    """
    import s3fs

    if not is_cut_off():
        raise SystemExit("Run this under `unshare -rn`, where it can reach nothing but loopback.")
    if (weed := weed_program()) is None:
        raise SystemExit("This needs SeaweedFS: make seaweedfs")
    credentials = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    user = {"name": "lm", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    folder.mkdir(parents=True)
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = {part: first_port + n for n, part in enumerate(["master", "volume", "filer", "s3"])}
    command = [weed, "server", f"-dir={folder}", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}"]
    command += ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=64"]
    command += [f"-{part}.port={port}" for part, port in ports.items()]
    with daemon(command, folder / "log", {}), Gate(ports["s3"]) as gate:
        threading.Thread(target=gate.serve_forever, args=(0.05,), daemon=True).start()
        os.environ.update(gate.environment())

        def takes_files() -> bool:
            with suppress(Exception):
                client = s3fs.S3FileSystem(skip_instance_cache=True)
                client.makedirs(BUCKET, exist_ok=True)
                client.pipe_file(f"{BUCKET}/ready", b"yes")
                # For its first 15 seconds, it gives a bucket no volume, and uploads may fail.
                asking = f"http://{LOOPBACK}:{first_port}/dir/assign?collection={BUCKET}"
                with urllib.request.urlopen(asking, timeout=30) as answer:
                    return "fid" in json.load(answer)
            time.sleep(0.3)
            return False

        wait_until(takes_files, f"SeaweedFS, whose log is {folder / 'log'}")
        yield gate
        gate.shutdown()
