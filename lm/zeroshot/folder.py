"""The files that an evaluation writes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lm.errors import UserError
from lm.files import read_json, replacing, write_json
from lm.zeroshot.journal import Journal
from lm.zeroshot.results import FORMAT_VERSION, Result
from lm.zeroshot.task import Prediction

REPORTS = ("results.csv", "figure.png", "figure.svg", "report.html")


class ResultsFolder:
    def __init__(self, path: Path):
        self.path = path
        self._results = path / "results.json"
        if path.is_file():
            raise UserError(f"{path} is a file. Choose a folder for --out.")
        if self._results.exists():
            self.read()  # Someone else's files must not be written over.
        elif found := [name for name in REPORTS if (path / name).exists()]:
            raise UserError(f"{path / found[0]} is not from lm. Choose another --out.")

    def journal(self, fingerprint: str) -> Journal:
        return Journal(self.path / "answers" / f"{fingerprint[:16]}.jsonl")

    def write(self, results: Sequence[Result], predictions: Sequence[Prediction]) -> None:
        """Saves all results so far, and the predictions behind the last of them."""
        with (
            replacing(self._predictions(results[-1])) as temporary,
            temporary.open("w", encoding="utf-8") as file,
        ):
            file.writelines(json.dumps(prediction) + "\n" for prediction in predictions)
        for name in REPORTS:  # They describe earlier results.
            (self.path / name).unlink(missing_ok=True)
        write_json(self._results, results)

    def read(self) -> list[Result]:
        results: list[Result] = read_json(self._results)
        with suppress(KeyError, TypeError):
            if results and all(result["format_version"] <= FORMAT_VERSION for result in results):
                return results
        raise UserError(f"{self._results} is not from this release of lm. Choose another --out.")

    def read_predictions(self, result: Result) -> list[Prediction]:
        with self._predictions(result).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    def _predictions(self, result: Result) -> Path:
        return self.path / "predictions" / str(result["model"]) / f"{result['task']}.jsonl"
