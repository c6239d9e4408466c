"""What `lm prepare` can be asked beyond one process: workers, and cleaning."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from lm.errors import UserError, require_at_least, suggest
from lm.extras import require_scale

ExecutorName = Literal["local", "slurm", "ray"]
FilterName = Literal["fineweb"]
MOST_FILTERED = 0.5  # of a source's bytes
# The rules by which text is cleaned. Raise it when the same input would lose other documents.
CLEANER = 1


@dataclass(frozen=True)
class WorkOptions:
    """Each is named after its flag."""

    workers: int | None = None
    executor: ExecutorName | None = None
    dedupe: bool = False
    filter: FilterName | None = None
    filter_limit: float | None = None

    @property
    def flag(self) -> str | None:
        """One of those that were given, for messages. With none, one process does the work."""
        given = [name for name, value in vars(self).items() if value not in (None, False)]
        return f"--{given[0].replace('_', '-')}" if given else None

    @property
    def cleans(self) -> bool:
        return bool(self.dedupe or self.filter)

    @property
    def worker_count(self) -> int:
        return self.workers or usable_cores()

    def key(self) -> list[object]:
        """All of them that a store's tokens depend on."""
        return [CLEANER, self.dedupe, self.filter] if self.cleans else []

    def check(self) -> None:
        require_at_least("--workers", self.workers, 1)
        for value, known in ((self.executor, ExecutorName), (self.filter, FilterName)):
            if value is not None and value not in get_args(known):
                raise UserError(f"lm does not know {value}. {suggest(value, get_args(known))}")
        if self.filter_limit is not None and not (self.filter and 0 < self.filter_limit <= 1):
            raise UserError("--filter-limit goes with --filter, and is a share, such as 0.8.")
        if self.executor in ("slurm", "ray") and not self.workers:
            raise UserError(f"--executor {self.executor} needs --workers: how many run at once.")
        if not self.flag:
            return
        if os.name != "posix":
            raise UserError(f"{self.flag} needs Linux or macOS. On Windows, use WSL.")
        require_scale(self.flag, "datatrove")
        if self.filter:
            require_scale("--filter", "spacy")
        if self.executor == "ray":
            require_scale("--executor ray", "ray")


ONE_PROCESS = WorkOptions()


def usable_cores() -> int:
    """A batch job or a container may be given only some of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
