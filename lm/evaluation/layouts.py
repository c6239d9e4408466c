"""Finding a split's rows in a data folder, as the hub or the benchmark's authors name its files."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from lm.errors import UserError
from lm.evaluation.task import TaskData
from lm.ingest.readers.rows import Row
from lm.ingest.readers.tables import read_rows, table_format
from lm.ingest.readers.text import find_encoding, open_text

_ALSO_NAMED = {"validation": ("validation", "valid", "val", "dev")}
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)")


def local_files(split: TaskData, data_dir: Path) -> list[Path]:
    """`test.jsonl`; or else `test-00000-of-00002.parquet`, `ARC-Easy-Test.jsonl` and the like."""
    tables = sorted(path for path in (data_dir / split.folder).glob("*") if table_format(path))
    exact = [p for p in tables if p.name.lower().startswith(f"{split.name}{table_format(p)}")]
    names = "|".join(map(re.escape, _ALSO_NAMED.get(split.name, [split.name])))
    word = re.compile(rf"(?<![a-z])({names})(?![a-z])")
    named = [path for path in tables if word.search(path.name.lower())]
    # ARC's authors also publish a CSV, with the choices run together.
    return exact or [path for path in named if table_format(path) != ".csv"] or named


def check_shards(paths: Sequence[Path]) -> None:
    """Several files must be all the shards of one table."""
    shards = [_SHARD.match(path.name) for path in paths]
    sets = {(shard[1], int(shard[3])) if shard else None for shard in shards}
    if len(paths) > 1 and (None in sets or len(sets) > 1):
        raise UserError(f"Both {paths[0]} and {paths[-1]} could be the data. Keep one of them.")
    if first := shards[0]:
        numbers = {int(shard[2]) for shard in shards if shard}
        if not len(numbers) == len(paths) == int(first[3]):
            raise UserError(
                f"{paths[0]} is one of {int(first[3])} shards, and {len(paths)} are there. A score "
                "needs each of them once."
            )


def rows_of(paths: Sequence[Path], columns: Collection[str], encoding: str | None) -> Iterator[Row]:
    for path in paths:
        rows = read_rows(path, columns, encoding)
        answers_file = _labels_beside(path) if "label" in columns else None
        yield from _labelled(list(rows), answers_file) if answers_file else rows


def _labels_beside(path: Path) -> Path | None:
    """PIQA's authors keep the answers in a file of their own."""
    stem = path.name.partition(".")[0].lower()
    names = [stem]
    if stem in _ALSO_NAMED["validation"]:
        names += _ALSO_NAMED["validation"]
    found = (path.with_name(f"{name}-labels.lst") for name in names)
    return next(filter(Path.is_file, found), None)


def _labelled(rows: Sequence[Row], path: Path) -> Iterator[Row]:
    with open_text(path, find_encoding(path)) as file:
        labels = file.read().split()
    if len(labels) != len(rows):
        raise UserError(f"{path} has {len(labels):,} labels for {len(rows):,} rows.")
    for row, label in zip(rows, labels, strict=True):
        yield row if row.has("label") else Row({**row.values, "label": label}, row.place, row.typed)
