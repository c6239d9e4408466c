"""Getting a task's rows, checked and chosen, from the hub, a folder or the shipped demo."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lm.errors import UserError, log
from lm.evaluation.core.loading import load_core
from lm.evaluation.core.suite import CORE, CORE_TASKS
from lm.evaluation.fingerprints import data_fingerprint
from lm.evaluation.layouts import check_shards, local_files, rows_of
from lm.evaluation.scripts import UNICODE_WORDS
from lm.evaluation.task import Benchmark, Case, Task, TaskData, TaskOptions, setting_of
from lm.files import cache_folder, digest, replacing
from lm.ingest.readers.tables import FORMATS
from lm.network import hub
from lm.network.datasets import stream_dataset

DEMO_FOLDER = Path(__file__).parent / "demo"
_OFFLINE_ADVICE = "Give local files with --data-dir DIR, or try the shipped examples with --demo."


def load_benchmarks(
    tasks: Sequence[Task[Any, Any]],
    options: TaskOptions,
    data_dir: Path | None,
    limit: int | None,
    encoding: str | None = None,
) -> list[Benchmark]:
    """Reads every row of every task, so that a fault shows before any model is loaded."""
    others = [task for task in tasks if task.name != CORE and task.name not in CORE_TASKS]
    if data_dir == DEMO_FOLDER and len(others) < len(tasks):
        raise UserError(f"--demo has no examples for {CORE}.")
    if data_dir is not None:
        _require_files(others, options, data_dir)
    loaded = load_core(tasks, options, data_dir, limit, encoding)
    loaded |= {task.name: _load(task, options, data_dir, limit, encoding) for task in others}
    return [loaded[task.name] for task in tasks if task.name in loaded]


def choose_rows(total: int, limit: int | None, seed: int) -> list[int]:
    """A seeded random subset. A larger limit keeps the rows of a smaller one."""
    return sorted(np.random.default_rng(seed).permutation(total)[:limit].tolist())


def _shot_count(task: Task[Any, Any], options: TaskOptions) -> int:
    if task.shot_data is None:
        return 0
    return task.default_shots if options.shots is None else options.shots


def _load(
    task: Task[Any, Any],
    options: TaskOptions,
    data_dir: Path | None,
    limit: int | None,
    encoding: str | None,
) -> Benchmark:
    def read(source: TaskData | Path) -> tuple[Path, list[Any]]:
        paths = _locate(source, data_dir)
        examples = [task.parse(row) for row in rows_of(paths, task.columns, encoding)]
        if not examples:
            raise UserError(f"{paths[0]} has no rows.")
        return paths[0], examples

    path, examples = read(task.data)
    task = task.for_references_of(examples)  # of them all, so that a limit changes no row's score
    count = _shot_count(task, options)
    shots: tuple[Any, ...] = ()
    if options.shots and task.shot_data is None:
        log.warning("%s takes no solved examples, so --shots does not change it.", task.name)
    if count and task.shot_data is not None:
        shot_path, pool = read(task.shot_data)
        if len(pool) < count:
            raise UserError(f"{shot_path} has {len(pool)} rows, too few for {count} shots.")
        shots = tuple(task.pick_shots(pool, count))

    options = replace(options, shots=count)
    rows = choose_rows(len(examples), limit, options.seed)
    demo = DEMO_FOLDER in path.parents
    source = "model-written demo examples" if demo else str(path)
    if isinstance(task.data, TaskData) and data_dir is None:
        source = ":".join(filter(None, [task.data.hub_id, task.data.hub_config, task.data.name]))
    protocol = task.protocol(options) | {
        "shots": count,
        "setting": setting_of(count),
        "data": source,
        "data_fingerprint": data_fingerprint(examples, shots),
        "rows_in_data": len(examples),
        "limit": limit,
        "seed": options.seed,
        "demo": demo,
    }
    if task.plugin_code:  # Results that other code judged are then set aside.
        protocol["plugin_fingerprint"] = task.plugin_code[:16]
    if not task.script.is_ascii:
        protocol["words"] = UNICODE_WORDS
    return Benchmark(task, [Case(n, examples[n], shots, options) for n in rows], options, protocol)


def _require_files(tasks: Sequence[Task[Any, Any]], options: TaskOptions, data_dir: Path) -> None:
    if not data_dir.is_dir():
        raise UserError(f"The data folder {data_dir} does not exist.")
    missing = [
        (task.name, split)
        for task in tasks
        for split in (task.data, task.shot_data if _shot_count(task, options) else None)
        if isinstance(split, TaskData) and not local_files(split, data_dir)
    ]
    if not missing:
        return
    names = list(dict.fromkeys(name for name, _ in missing))
    if data_dir == DEMO_FOLDER:
        raise UserError(f"--demo has no examples for {', '.join(names)}.")
    if data_dir.name in names:
        raise UserError(f"--data-dir holds a folder for each task. Did you mean {data_dir.parent}?")
    files = ", ".join(f"{name} ({split.folder}/{split.name}.*)" for name, split in missing)
    raise UserError(
        f"{data_dir} has no data for {files}. Add each as one of {', '.join(FORMATS)}, or choose "
        "others with --tasks."
    )


def _locate(source: TaskData | Path, data_dir: Path | None) -> list[Path]:
    if isinstance(source, Path):
        return [source]
    if data_dir is None:
        return [_fetch(source)]
    check_shards(paths := local_files(source, data_dir))
    return paths


def _fetch(split: TaskData) -> Path:
    """Streams one split into the cache, so that a data set's other splits are never downloaded."""
    key = digest([split.hub_id, split.hub_config])[:12]
    path = cache_folder("benchmarks") / f"{split.folder}-{key}" / f"{split.name}.jsonl"
    with suppress(OSError, ValueError), path.open("rb") as lines:  # A bad entry is made again.
        if sum(isinstance(json.loads(line), dict) for line in lines):
            return path
    rows = stream_dataset(split.hub_id, split.hub_config, split.name, _OFFLINE_ADVICE)
    log.info("Downloading the %s split of %s", split.name, split.hub_id)
    with (
        hub.reading(f"the data set {split.hub_id}", _OFFLINE_ADVICE),
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8") as file,
    ):
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
