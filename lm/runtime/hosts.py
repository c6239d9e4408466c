"""Several hosts: joining them, checking that they agree, and failing as one."""

import ipaddress
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import Int

from lm.errors import UserError, log
from lm.files import digest
from lm.runtime import slurm
from lm.runtime.machine import may_be_in_tpu_pod

SHARED_DISK = "The run folder must be on a disk that all hosts share."
JOIN_SECONDS = 300
_SAME_COMMAND = "Start each with the same command."
_LONGEST_MESSAGE = 2048  # bytes


class HostFailed(UserError):
    """An error that every host knows of."""


def connect(
    coordinator: str | None,
    hosts: int | None,
    host_id: int | None,
    heartbeat_seconds: int,
    patience: float | None = None,
) -> None:
    """Joins the hosts that are named, or else a Slurm job's or TPU pod's, before JAX computes."""
    if hosts == 1 and coordinator is None:
        return
    options = _given(coordinator, hosts, host_id)
    if jax.distributed.is_initialized():
        return
    if not options and slurm.has_peers():
        options = {"local_device_ids": slurm.own_gpus()}
    if not options and not may_be_in_tpu_pod():
        return
    log.info("Waiting for the other hosts.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    timeouts = {f"{kind}_timeout_seconds": heartbeat_seconds for kind in ("heartbeat", "shutdown")}
    try:
        _initialize(options | timeouts, patience or JOIN_SECONDS)
    except (RuntimeError, ValueError, TimeoutError) as error:
        if not options and isinstance(error, RuntimeError | ValueError) and _is_alone():
            return  # a lone TPU host that has computed
        raise UserError(f"Could not join the other hosts: {error}") from None


def _initialize(options: dict[str, Any], seconds: float) -> None:
    """In a thread, because JAX's own wait ignores Ctrl-C, and ends by aborting the process."""
    joined: Future[None] = Future()

    def join() -> None:
        try:
            joined.set_result(jax.distributed.initialize(**options, initialization_timeout=10**6))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    if not wait([joined], seconds).done:
        raise TimeoutError(
            f"not all came within {seconds:g} s. Start the same command on each, or add --hosts 1 "
            "to train on this one alone."
        )
    joined.result()


def _given(coordinator: str | None, hosts: int | None, host_id: int | None) -> dict[str, Any]:
    if coordinator is None and hosts is None and host_id is None:
        return {}
    if coordinator is None or hosts is None or host_id is None:
        raise UserError("Give --coordinator, --hosts and --host-id together.")
    address = re.fullmatch(r"\[?([^/\s]+?)\]?:(\d{1,5})", coordinator)
    if not address or not 0 < int(address[2]) < 65536:
        raise UserError(f"--coordinator should be host 0's ADDRESS:PORT, not {coordinator}.")
    if not 0 <= host_id < hosts:
        raise UserError(f"--host-id must be from 0 to --hosts minus 1, not {host_id} of {hosts}.")
    listen_on = None  # A host's own name may resolve to loopback, so a name listens everywhere.
    if address[1] == "localhost" or _is_ip_address(address[1]):
        listen_on = coordinator
    return {
        "coordinator_address": coordinator,
        "num_processes": hosts,
        "process_id": host_id,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": listen_on,
    }


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def is_first() -> bool:
    """Whether this is the host that writes a run's settings and logs."""
    return jax.process_index() == 0


def _is_alone() -> bool:
    return bool(jax.process_count() == 1)


def all_devices(local: Sequence[Any]) -> list[Any]:
    """As many devices of each host as `local` has, host by host."""
    agree("how many devices each has", len(local))
    by_host = (jax.local_devices(host) for host in range(jax.process_count()))
    return [device for devices in by_host for device in devices[: len(local)]]


def gather(value: int) -> Int[np.ndarray, " hosts"]:
    """Each host's value. It returns only when all hosts have called it."""
    return _gather(value, None)


def slowest(seconds: float) -> float:
    """The most that any host has. Positive floats are in the same order as their bits."""
    bits = gather(int(np.float32(seconds).view(np.int32)))
    return float(bits.max().view(np.float32))


@contextmanager
def together() -> Iterator[None]:
    """An error on any host is raised on all, at their next `gather` or at the block's end.

    The block may use no other collective, since a host that has failed would not join in it.
    """
    try:
        yield
    except (UserError, OSError) as error:
        if _is_alone() or isinstance(error, HostFailed):
            raise
        _gather(0, str(error))
        raise HostFailed(str(error)) from None
    wait_for_all()


def first_message(message: str | None) -> str | None:
    """That of the first host that has one."""
    speakers = np.flatnonzero(gather(message is not None))
    return _broadcast(message, speakers[0]) if len(speakers) else None


def _gather(value: int, failure: str | None) -> Int[np.ndarray, " hosts"]:
    values, failed = _all_gather(np.array([value, failure is not None], np.int32)).T
    if failed.any():
        host = int(failed.argmax())
        message = _broadcast(failure, host)
        if failure is None:
            raise HostFailed(f"Host {host} stopped: {message}")
    return np.asarray(values)


def _broadcast(message: str | None, host: int) -> str:
    data = (message or "").encode(errors="backslashreplace")[:_LONGEST_MESSAGE]
    rows = _all_gather(np.frombuffer(data.ljust(_LONGEST_MESSAGE), np.uint8))
    return str(rows[host].tobytes().decode(errors="ignore").rstrip())


def _all_gather(row: Int[np.ndarray, " values"]) -> Int[np.ndarray, "hosts values"]:
    if _is_alone():
        return row[None]
    if jax.config.values["jax_enable_compilation_cache"]:
        # Only host 0 fills that cache, and hosts hang if one loads what another compiles.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    if len(set(Counter(device.process_index for device in jax.devices()).values())) > 1:
        raise HostFailed(f"The hosts differ in how many devices each has. {_SAME_COMMAND}")
    return np.asarray(multihost_utils.process_allgather(row[None], tiled=True))


def sees(path: Path, seconds: float) -> bool:
    """Whether a file that host 0 made is here. NFS remembers for a while that it was not."""
    deadline = time.monotonic() + seconds
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(1)
        for folder in reversed(path.absolute().parents[:3]):  # Listing refreshes that memory.
            with suppress(OSError):
                os.listdir(folder)
    return path.exists()


def wait_for_all() -> None:
    gather(0)


def differing(value: object) -> list[int]:
    """The hosts whose value is not host 0's."""
    hashes = gather(int(digest(value)[:7], 16))
    return [host for host, found in enumerate(hashes) if found != hashes[0]]


def agree(subject: str, value: object, advice: str = _SAME_COMMAND) -> None:
    if others := differing(value):
        raise HostFailed(f"Hosts 0 and {others[0]} differ in {subject}. {advice}")
