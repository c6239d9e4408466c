"""Several hosts: joining them with `jax.distributed`, and checking that they agree."""

import ipaddress
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from lm import slurm
from lm.errors import UserError, log
from lm.files import digest
from lm.machine import may_be_in_tpu_pod


def connect(
    coordinator: str | None, hosts: int | None, host_id: int | None, heartbeat_seconds: int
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
    try:
        jax.distributed.initialize(
            **options,
            heartbeat_timeout_seconds=heartbeat_seconds,
            shutdown_timeout_seconds=heartbeat_seconds,
        )
    except (RuntimeError, ValueError) as error:
        if not options and jax.process_count() == 1:  # a lone TPU host that has computed
            return
        raise UserError(f"Could not join the other hosts: {error}") from None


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
    return {
        "coordinator_address": coordinator,
        "num_processes": hosts,
        "process_id": host_id,
        "cluster_detection_method": "deactivate",
        # A host's own name may resolve to loopback, so with a name it listens everywhere.
        "coordinator_bind_address": coordinator if _is_address(address[1]) else None,
    }


def _is_address(host: str) -> bool:
    try:
        return bool(host == "localhost" or ipaddress.ip_address(host))
    except ValueError:
        return False


def is_first() -> bool:
    """Whether this is the host that writes."""
    return jax.process_index() == 0


def all_devices(local: Sequence[Any]) -> list[Any]:
    """As many devices of each host as `local` has, host by host."""
    if jax.process_count() > 1:
        # Only host 0 fills that cache, and hosts hang if one loads a step that another compiles.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    agree("how many devices each has", len(local))
    by_host = (jax.local_devices(host) for host in range(jax.process_count()))
    return [device for devices in by_host for device in devices[: len(local)]]


def gather(values: Sequence[int]) -> np.ndarray:
    """Each host's values, as rows. It returns only when all hosts have called it."""
    row = np.array([values], np.int32)
    if jax.process_count() == 1:
        return row
    return np.asarray(multihost_utils.process_allgather(row, tiled=True))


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
    gather([0])


def agree(subject: str, value: object, advice: str = "Start each with the same command.") -> None:
    hashes = gather([int(digest(value)[:7], 16)])[:, 0]
    if others := np.flatnonzero(hashes != hashes[0]).tolist():
        raise UserError(f"Hosts 0 and {others[0]} differ in {subject}. {advice}")
