"""The files that an evaluation writes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from pydantic import NonNegativeInt

from lm import upgrades
from lm.errors import UserError
from lm.evaluation.cache import ResponseCache, answerer
from lm.evaluation.results import FORMAT_VERSION, Result, Whole, made_portable
from lm.evaluation.task import Prediction
from lm.files import read_json, replacing, write_json
from lm.inference.engine import Engine
from lm.records import Record, check_version, numbered_lines, read_line, validated

# Each with something that ours has near its start.
REPORTS = {
    "results.csv": b"model,task,kind,",
    "figure.png": b"Matplotlib",
    "figure.svg": b"<svg xmlns:xlink=",
    "report.html": b"<title>Zero-shot results",
}


_MARKED_BYTES = 1000


class _StoredPrediction(Record):
    """Its other keys depend on the task."""

    row: NonNegativeInt


class ResultsFolder:
    def __init__(self, path: Path):
        self.path = path
        self._results = path / "results.json"
        self._curves = path / "curves.json"
        self._replaced = path / "replaced.json"
        if path.is_file():
            raise UserError(f"{path} is a file. Choose a folder for --out.")

    def check_writable(self) -> None:
        path = self.path
        is_ours = self._results.exists() and bool(self.read())
        self._read_replaced()  # which refuses someone else's
        for name, mark in REPORTS.items():  # Someone else's files must not be written over.
            if (path / name).exists() and not (is_ours and _has_mark(path / name, mark)):
                raise UserError(
                    f"{path / name} is not from lm zeroshot. Move it, or choose another --out."
                )
        # An evaluation that was stopped before its first result has left answers.
        if (path / "predictions").exists() and not is_ours and not self._has_answers():
            raise UserError(f"{path / 'predictions'} is not from lm. Choose another --out.")

    def responses(self, engine: Engine) -> ResponseCache:
        path = self.path / "answers" / f"{engine.fingerprint[:16]}.jsonl"
        return ResponseCache(path, answerer(engine))

    def write(
        self, results: Sequence[Result], newest: Result, predictions: Sequence[Prediction]
    ) -> None:
        """Saves all results so far, and the predictions behind the newest of them."""
        self._keep_replaced(newest)
        with (
            replacing(self._predictions(newest)) as temporary,
            temporary.open("w", encoding="utf-8") as file,
        ):
            file.writelines(json.dumps(prediction) + "\n" for prediction in predictions)
        if "checkpoint" in newest:
            points = {(r["model"], r["task"]): r for r in [*self.read_curves(), newest]}
            write_json(self._curves, [point | {"versus": {}} for point in points.values()])
        for name in REPORTS:  # They describe earlier results.
            (self.path / name).unlink(missing_ok=True)
        write_json(self._results, results)

    def read(self) -> list[Result]:
        return _read_results(self._results)

    def read_curves(self) -> list[Result]:
        """Of every checkpoint scored here. A run prunes its own, so they cannot be scored again."""
        points = _read_results(self._curves) if self._curves.exists() else []
        for n, point in enumerate(points):
            if "checkpoint" not in point:
                raise UserError(f"{self._curves} is damaged: {n}.checkpoint is missing.")
        return points

    def read_everything(self) -> list[Result]:
        """Earlier releases left only the last command's in results.json, and others on curves."""
        results = self.read() if self._results.exists() else []
        listed = {(result["model"], result["task"]) for result in results}
        return [p for p in self.read_curves() if (p["model"], p["task"]) not in listed] + results

    def read_predictions(self, result: Result) -> list[Prediction]:
        path = self._predictions(result)
        predictions = []
        for number, line in numbered_lines(path):
            read_line(line, _StoredPrediction, path, number)
            predictions.append(json.loads(line))
        return predictions

    def _read_replaced(self) -> list[Result]:
        return _read_results(self._replaced) if self._replaced.exists() else []

    def _keep_replaced(self, newest: Result) -> None:
        """The same model's entry for the same task, unless this only repeats it."""
        for old in self.read_everything():
            is_same_place = (old["model"], old["task"]) == (newest["model"], newest["task"])
            repeats = all(old.get(key) == newest.get(key) for key in ("protocol", "overlap"))
            if is_same_place and not repeats:
                kept = self._read_replaced()
                if old not in kept:
                    write_json(self._replaced, [*kept, old])

    def _has_answers(self) -> bool:
        return any(self.path.glob(f"answers/{'[0-9a-f]' * 16}.jsonl"))

    def _predictions(self, result: Result) -> Path:
        return self.path / "predictions" / result["model"] / f"{result['task']}.jsonl"


def _read_results(path: Path) -> list[Result]:
    stored = read_json(path)
    if not (isinstance(stored, list) and stored):
        raise UserError(f"{path} is not from lm. Choose another --out.")
    results = [upgrades.result(check_version(entry, FORMAT_VERSION, path)) for entry in stored]
    validated(results, list[Whole[Result]], path)  # What it returns would lack any unknown keys.
    # Earlier releases stored whole paths.
    return [made_portable(cast(Result, result)) for result in results]


def _has_mark(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return mark in file.read(_MARKED_BYTES)
