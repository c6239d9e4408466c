"""What Slurm's variables say of this task: whether it has peers, and which GPUs are its own."""

import os
import re
from contextlib import suppress

from lm.errors import UserError, log, some
from lm.runtime.machine import nvidia_gpus


def has_peers() -> bool:
    """Only `srun` starts any. A batch script that runs one Python has no others to wait for."""
    if _number("SLURM_STEP_NUM_TASKS", 1) == 1:
        return False
    if _is_typed_into_a_shell():
        log.info("Note: this shell is one task of a Slurm step, so the run stays on this host.")
        return False
    return True


def _is_typed_into_a_shell() -> bool:
    """`srun -n8 --pty bash` counts 8 tasks, but what is typed into that shell runs once."""
    task = _number("SLURM_TASK_PID", 0)
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    with suppress(OSError):  # A step started from it inherits that variable, but no terminal.
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    return True


def own_gpus() -> list[int] | None:
    """Numbered among those that it sees. JAX would take one, by its rank (jax-ml/jax#23452)."""
    seen, tasks = nvidia_gpus(), _tasks_on_this_node()
    if not seen or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if seen in (1, _number("SLURM_GPUS_PER_TASK", 0)) or seen < _number("SLURM_GPUS_ON_NODE", 0):
        return list(range(seen))  # Slurm has hidden the other tasks' from it.
    if seen < tasks:
        raise UserError(
            f"{tasks} Slurm tasks on this node cannot share its {seen} GPUs. Start one task a "
            "node, or one a GPU."
        )
    each, idle = divmod(seen, tasks)
    if idle:
        log.warning("Warning: %d tasks on this node leave %s idle.", tasks, some(idle, "GPU"))
    first = _number("SLURM_LOCALID", 0) * each
    return list(range(first, first + each))


def _tasks_on_this_node() -> int:
    """Slurm lists them node by node: `2(x3),1` stands for 2, 2, 2, 1."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if counts := [int(count) for count, times in listed for _ in range(int(times or 1))]:
        return counts[min(_number("SLURM_NODEID", 0), len(counts) - 1)]
    return max(1, _number("SLURM_STEP_NUM_TASKS", 1) // _number("SLURM_STEP_NUM_NODES", 1))


def _number(name: str, default: int) -> int:
    """A count of GPUs may follow their type, as in `h100:4`."""
    found = re.search(r"\d+$", os.environ.get(name, ""))
    return int(found[0]) if found else default
