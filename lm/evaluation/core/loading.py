"""CORE's rows: from the pinned commit or a data folder, in the reference's order, with shots."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lm.errors import UserError, log
from lm.evaluation.core.aggregate import CoreAggregate, TaskRow
from lm.evaluation.core.suite import COMMIT, CORE, CORE_TASKS, REPOSITORY
from lm.evaluation.core.tasks import CoreRow, CoreTask, PinnedFile
from lm.evaluation.task import Benchmark, Case, Task, TaskOptions, setting_of
from lm.files import digest
from lm.ingest.readers.tables import read_rows
from lm.network.downloads import download

ADDRESS = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/scripts/eval/local_data"
_ORDER_SEED = 1337
_SHOTS_SEED = 1234
_ADVICE = (
    f"Copy scripts/eval/local_data of {REPOSITORY} to DIR/{CORE}, and give it with --data-dir DIR."
)


class _CoreFile(NamedTuple):
    rows: list[CoreRow]
    fingerprint: str
    is_pinned: bool


def load_core(
    tasks: Sequence[Task[Any, Any]],
    options: TaskOptions,
    data_dir: Path | None,
    limit: int | None,
    encoding: str | None,
) -> dict[str, Benchmark]:
    """By name, for those tasks that are CORE's. With the aggregate, a file may be missing."""
    parts = [task for task in tasks if isinstance(task, CoreTask)]
    aggregates = [task for task in tasks if isinstance(task, CoreAggregate)]
    if not parts:
        return {}
    _check_options(parts, options, limit)
    if data_dir is not None:
        parts = _with_files(parts, data_dir, may_lack=bool(aggregates))
    folder = f"{REPOSITORY}@{COMMIT[:7]}" if data_dir is None else str(data_dir / CORE)

    files: dict[PinnedFile, _CoreFile] = {}
    benchmarks = {}
    for task in parts:
        path = _fetch(task.file) if data_dir is None else data_dir / CORE / task.file.path
        if task.file not in files:
            files[task.file] = _read(task, path, encoding)
        source = f"{folder}:{task.file.path}" if data_dir is None else str(path)
        benchmarks[task.name] = _benchmark(task, files[task.file], source, options, limit)
    for aggregate in aggregates:
        benchmarks[CORE] = _joined(aggregate, list(benchmarks.values()), folder, options)
    return benchmarks


def _check_options(tasks: Sequence[CoreTask], options: TaskOptions, limit: int | None) -> None:
    if options.shots is not None:
        raise UserError("CORE fixes each task's number of solved examples. Leave out --shots.")
    if options.seed:
        raise UserError("CORE fixes the order of its rows, and its examples. Leave out --seed.")
    neediest = max(tasks, key=lambda task: task.default_shots)
    if limit is not None and limit <= (shots := neediest.default_shots):
        raise UserError(
            f"{neediest.name} draws each row's {shots} solved examples from the other rows within "
            f"the limit, so --limit must be {shots + 1} or more."
        )


def _with_files(tasks: Sequence[CoreTask], data_dir: Path, may_lack: bool) -> list[CoreTask]:
    present = [task for task in tasks if (data_dir / CORE / task.file.path).is_file()]
    if not (data_dir / CORE).is_dir() or (may_lack and not present):
        raise UserError(
            f"{data_dir} has no folder {CORE} with CORE's files, such as "
            f"{CORE}/{tasks[0].file.path}. {_ADVICE}"
        )
    if lacking := [f"{t.name} ({CORE}/{t.file.path})" for t in tasks if t not in present]:
        problem = f"{data_dir} has no data for {', '.join(lacking)}"
        if not may_lack:
            raise UserError(f"{problem}. {_ADVICE}")
        log.warning("Warning: %s, so there will be no aggregate.", problem)
    return present


def _fetch(file: PinnedFile) -> Path:
    url = f"{ADDRESS}/{file.path}"
    for _ in range(2):  # The first may be a damaged copy in the cache.
        path = download(url, _ADVICE)
        if blob_id(path) == file.blob:
            return path
        path.unlink()
    raise UserError(f"What {url} gave has the wrong checksum. {_ADVICE}")


def blob_id(path: Path) -> str:
    """As `git hash-object` gives it."""
    data = path.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def _read(task: CoreTask, path: Path, encoding: str | None) -> _CoreFile:
    is_pinned = blob_id(path) == task.file.blob
    table = read_rows(path, task.columns, "utf-8" if is_pinned else encoding)
    rows = [task.parse(row) for row in table]
    if not rows:
        raise UserError(f"{path} has no rows.")
    return _CoreFile(rows, digest(rows)[:16], is_pinned)


def _benchmark(
    task: CoreTask, file: _CoreFile, source: str, options: TaskOptions, limit: int | None
) -> Benchmark:
    count = task.default_shots
    if len(file.rows) <= count:
        raise UserError(f"{source} has {len(file.rows)} rows, too few for {count} shots.")
    order = list(range(len(file.rows)))
    random.Random(_ORDER_SEED).shuffle(order)
    order = order[:limit]
    options = replace(options, shots=count)
    cases = []
    for n, row in enumerate(order):
        others = random.Random(_SHOTS_SEED + n).sample(range(len(order) - 1), count)
        shots = [file.rows[order[other if other < n else other + 1]] for other in others]
        cases.append(Case(row, file.rows[row], shots, options))
    protocol = task.protocol(options) | {
        "suite": CORE,
        "shots": count,
        "setting": setting_of(count),
        "data": source,
        "data_fingerprint": file.fingerprint,
        "unpinned_files": [] if file.is_pinned else [task.file.path],
        "rows_in_data": len(file.rows),
        "limit": limit,
        "demo": False,
    }
    return Benchmark(task, cases, options, protocol)


def _joined(
    aggregate: CoreAggregate, parts: Sequence[Benchmark], source: str, options: TaskOptions
) -> Benchmark:
    """Its rows are in the suite's order, however the tasks were named."""
    parts = sorted(parts, key=lambda part: list(CORE_TASKS).index(part.task.name))
    rows = [TaskRow(part.task.name, case.example) for part in parts for case in part.cases]
    protocols = [part.protocol for part in parts]
    most_shots = max(each["shots"] for each in protocols)
    protocol = aggregate.protocol(options) | {
        "suite": CORE,
        "shots": most_shots,
        "setting": f"few-shot (up to {most_shots} examples in the prompt)",
        "data": source,
        "data_fingerprint": digest([each["data_fingerprint"] for each in protocols])[:16],
        "unpinned_files": sorted({path for each in protocols for path in each["unpinned_files"]}),
        "rows_in_data": sum(each["rows_in_data"] for each in protocols),
        "limit": protocols[0]["limit"],
        "demo": False,
    }
    cases = [Case(n, row, (), options) for n, row in enumerate(rows)]
    return Benchmark(aggregate, cases, options, protocol)
