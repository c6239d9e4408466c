"""The results of an evaluation as they arrive, with the differences between models."""

from collections.abc import Collection, Sequence

from lm.errors import UserError, log, some
from lm.zeroshot.datasets import Benchmark
from lm.zeroshot.folder import ResultsFolder
from lm.zeroshot.results import Outcome, Result, difference
from lm.zeroshot.series import comparisons, in_order

_MAY_DIFFER = ("data", "limit")  # The data's fingerprint and the rows are compared instead.


class Scoreboard:
    def __init__(self, order: Sequence[str]):
        """`order` has the names of the runs and the other models, as the user gave them."""
        self._order = order
        self._results: dict[tuple[str, str], Result] = {}  # by model and task
        self._outcomes: dict[tuple[str, str], Outcome] = {}

    def add(self, result: Result, outcome: Outcome | None = None) -> None:
        key = result["model"], result["task"]
        self._results[key] = result
        if outcome:
            self._outcomes[key] = outcome

    def restore(
        self, folder: ResultsFolder, earlier: Sequence[Result], benchmark: Benchmark, tokenizer: str
    ) -> None:
        """Takes in a run's checkpoints that were scored before, if that was in the same way."""
        protocol = {key: v for key, v in benchmark.protocol.items() if key not in _MAY_DIFFER}
        rows, task, unlike = [case.row for case in benchmark.cases], benchmark.task, []
        for result in earlier:
            if result["task"] != task.name or "not_run" in result:
                continue
            is_alike = all(result["protocol"].get(key) == v for key, v in protocol.items())
            if not is_alike or result["examples"] != len(rows):
                unlike.append(result)
                continue
            try:
                predictions = folder.read_predictions(result)
                if [prediction["row"] for prediction in predictions] != rows:
                    raise UserError("they are of other rows")
                outcome = Outcome(tokenizer, len(rows), task.measure(predictions))
            except (UserError, OSError, KeyError, TypeError):
                log.warning(
                    "Warning: the predictions of %s on %s are missing or damaged, so it is left "
                    "off the curve.",
                    result["model"],
                    task.name,
                )
                continue
            # Its overlap was with the corpus of another command.
            kept = {key: value for key, value in result.items() if key != "overlap"}
            self.add(kept | {"versus": {}}, outcome)
        if unlike:
            log.info(
                "Note: %s of %s had other rows or settings for %s, so the curve leaves them out.",
                some(len(unlike), "earlier checkpoint"),
                unlike[0]["checkpoint"]["run"],
                task.name,
            )

    def compare(self, task: str) -> None:
        """Brings each `versus` up to date. A difference that is still wanted is not redone."""
        results = [result for result in self.results() if result["task"] == task]
        for name, others in comparisons(results).items():
            result, ours = self._results[name, task], self._outcomes[name, task]
            result["versus"] = {
                other: result["versus"].get(other) or difference(ours, self._outcomes[other, task])
                for other in others
            }

    def results(self) -> list[Result]:
        def rank(result: Result) -> int:
            return self._order.index(result.get("checkpoint", {}).get("run", result["model"]))

        return in_order(sorted(self._results.values(), key=rank))

    def results_of(self, models: Collection[str]) -> list[Result]:
        return [r for model in models for r in self._results.values() if r["model"] == model]
