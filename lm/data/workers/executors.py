"""Handing a round of tasks to one of datatrove's executors. This runs in a process of its own.

An executor's pool waits for ever if one of its workers is killed, so the command must be able to
end the executor and start another. This process also ends its tasks when the command dies.
"""

import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from datatrove.executor import LocalPipelineExecutor, RayPipelineExecutor, SlurmPipelineExecutor

import lm.data.workers.writing  # noqa: F401  (Workers that are forked then import nothing.)
from lm.data.workers.launcher import LaunchOrder

MOST_IN_AN_ARRAY = 1000  # Slurm's usual limit
SECONDS_BETWEEN_LOOKS = 2  # at Slurm's queue, and one more for each hundred workers


class _Slurm(SlurmPipelineExecutor):  # type: ignore[misc]
    """It leaves the partition and the time to Slurm's defaults and the SBATCH_ variables.

    Jobs start in the folder of logs, so the script holds no path of the user's.
    """

    def get_sbatch_args(self, max_array: int = 1) -> dict[str, object]:
        arguments = super().get_sbatch_args(max_array)
        unwanted = ("partition", "time", "output", "error")
        return {name: value for name, value in arguments.items() if name not in unwanted}

    def get_launch_file_contents(self, sbatch_args: dict[str, object], run_script: str) -> str:
        command = [sys.executable, "-m", "datatrove.tools.launch_pickled_pipeline", "executor.pik"]
        return str(super().get_launch_file_contents(sbatch_args, shlex.join(["exec", *command])))

    def launch_merge_stats(self) -> None:
        """lm keeps its own."""


def _run_locally(order: LaunchOrder) -> None:
    # Nothing here has opened a bucket, whose client would not survive a fork. macOS's libraries
    # would not either.
    start_method = "fork" if sys.platform == "linux" else "forkserver"
    LocalPipelineExecutor(**_arguments(order), start_method=start_method).run()


def _run_on_ray(order: LaunchOrder) -> None:
    import ray

    # With "auto", it joins the cluster that RAY_ADDRESS names or that runs here, and starts none.
    try:
        ray.init(os.environ.get("RAY_ADDRESS", "auto"), ignore_reinit_error=True)
    except ConnectionError as error:
        sys.exit(f"{error} Start a cluster with `ray start`, or name one in RAY_ADDRESS.")
    RayPipelineExecutor(**_arguments(order)).run()


def _run_on_slurm(order: LaunchOrder) -> None:
    os.makedirs(order.logs, exist_ok=True)
    os.chdir(order.logs)
    os.environ["SBATCH_OUTPUT"] = os.path.join(order.logs.replace("%", "%%"), "%A_%a.out")
    # Many tasks need several arrays, which share the workers, or else wait for one another.
    arrays = math.ceil(len(order.step.tasks) / MOST_IN_AN_ARRAY)
    executor = _Slurm(
        **_arguments(order._replace(workers=order.workers // arrays or order.workers)),
        job_name=order.name,
        time=None,
        partition=None,
        qos=None,
        max_array_size=math.ceil(len(order.step.tasks) / arrays),
        max_array_launch_parallel=order.workers >= arrays,
    )
    try:
        executor.launch_job()
    except subprocess.CalledProcessError:
        sys.exit(1)  # sbatch has said why.
    while _is_queued(order.name):
        time.sleep(SECONDS_BETWEEN_LOOKS + order.workers / 100)


def _is_queued(name: str) -> bool:
    """A controller that does not answer may still have it."""
    found = subprocess.run(["squeue", "--noheader", f"--name={name}"], capture_output=True)
    return bool(found.returncode or found.stdout.strip())


def _arguments(order: LaunchOrder) -> dict[str, Any]:
    tasks = len(order.step.tasks)
    workers = min(order.workers, tasks)
    return {"pipeline": [order.step], "tasks": tasks, "workers": workers, "logging_dir": order.logs}


_RUNNERS = {"local": _run_locally, "ray": _run_on_ray, "slurm": _run_on_slurm}


def _listen(command: Connection, orders: SimpleQueue[LaunchOrder], scratch: str) -> None:
    """Until the command hangs up or dies. Every process of this one's group then ends."""
    order = None
    try:
        while True:
            orders.put(order := command.recv())
    finally:
        if order and order.executor == "slurm":
            subprocess.run(["scancel", f"--name={order.name}"], capture_output=True)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def main(descriptor: int, scratch: str) -> None:
    command = Connection(descriptor)
    orders: SimpleQueue[LaunchOrder] = SimpleQueue()
    threading.Thread(target=_listen, args=(command, orders, scratch), daemon=True).start()
    while order := orders.get():
        _RUNNERS[order.executor](order)
        command.send(order.name)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
