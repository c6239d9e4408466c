"""The results of a folder, old and new, with the differences between models."""

from collections.abc import Sequence
from itertools import chain, count

from lm.errors import UserError, log
from lm.evaluation.cache import code_fingerprint
from lm.evaluation.core.suite import CORE
from lm.evaluation.examiners import TranslatorExaminer
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.results import Result, is_core_task, is_supervised, shown
from lm.evaluation.series import comparisons, in_order
from lm.evaluation.summaries import Outcome, difference
from lm.evaluation.task import Benchmark

_MAY_DIFFER = ("data", "limit")  # The data's fingerprint and the rows are compared instead.


class Scoreboard:
    def __init__(self, order: Sequence[str]):
        """`order` has the names of the runs and the other models, as the user gave them."""
        self._order = list(order)
        self._results: dict[tuple[str, str], Result] = {}  # by model and task
        self._outcomes: dict[tuple[str, str], Outcome] = {}

    def add(self, result: Result, outcome: Outcome | None = None) -> None:
        model, task = result["model"], result["task"]
        key = model, task
        self._results[key] = result
        self._outcomes.pop(key, None)
        if outcome:
            self._outcomes[key] = outcome
        for other in self._results.values():  # They were compared with the entry that it replaces.
            if other["task"] == task and "versus" in other:
                other["versus"].pop(model, None)

    def restore(self, folder: ResultsFolder, benchmarks: Sequence[Benchmark]) -> None:
        """Takes in every earlier entry. Those that cannot stand beside today's are set aside."""
        today = {benchmark.task.name: benchmark for benchmark in benchmarks}
        for result in folder.read_everything():
            self._results[result["model"], result["task"]] = result
            try:
                self._take_in(result, folder, today.get(result["task"]))
            except (UserError, OSError, KeyError, TypeError):
                result["set_aside"] = True
                log.warning(
                    "Warning: the predictions of %s on %s are missing or damaged, so the reports "
                    "leave it out.",
                    result["model"],
                    result["task"],
                )
        # An aggregate is shown only beside the very scores that it is the mean of.
        for (model, _), result in self._results.items():
            if is_core_task(result) and "set_aside" in result and (model, CORE) in self._results:
                self._results[model, CORE]["set_aside"] = True
                self._outcomes.pop((model, CORE), None)

    def _take_in(self, result: Result, folder: ResultsFolder, benchmark: Benchmark | None) -> None:
        if benchmark and _is_alike(result, benchmark):
            result.pop("set_aside", None)
        elif benchmark:
            result["set_aside"] = True
        if "set_aside" in result or "not_run" in result:
            return
        predictions = folder.read_predictions(result)
        if benchmark is None:
            return
        if [p["row"] for p in predictions] != [case.row for case in benchmark.cases]:
            raise UserError("they are of other rows")
        measures = benchmark.task.measure(predictions)
        protocol = result["protocol"]
        # Other code may answer otherwise, so what it scored is not compared with today's.
        if protocol.get("code_fingerprint") == code_fingerprint():
            outcome = Outcome(protocol["tokenizer_fingerprint"], len(predictions), measures)
            self._outcomes[result["model"], result["task"]] = outcome

    def claim(self, name: str, fingerprint: str) -> str:
        """A model's name here. If other weights have it, that is `NAME-2`, and so on."""
        owners = {
            model.lower(): (model, result["protocol"].get("model_fingerprint"))
            for (model, _), result in self._results.items()
        }
        others = {each.lower() for each in self._order if each != name}
        for choice in chain([name], (f"{name}-{n}" for n in count(2))):
            ours = choice, fingerprint[:16]
            if owners.get(choice.lower(), ours) == ours and choice.lower() not in others:
                break
        self._order[self._order.index(name)] = choice
        return choice

    def compare(self, task: str) -> None:
        """Brings each `versus` up to date. A difference that is still wanted is not redone."""
        results = [r for r in self.results() if r["task"] == task]
        visible = {result["model"] for result in shown(results)}
        for result in shown(results):
            if versus := result.get("versus"):
                result["versus"] = {name: versus[name] for name in versus if name in visible}
        current = [result for result in results if (result["model"], task) in self._outcomes]
        for name, others in comparisons(current).items():
            result = self._results[name, task]
            ours = self._outcomes[name, task]
            result["versus"] = {
                other: result["versus"].get(other) or difference(ours, self._outcomes[other, task])
                for other in others
            }

    def results(self) -> list[Result]:
        """The models of earlier commands come first."""

        def rank(result: Result) -> int:
            name = result["checkpoint"]["run"] if "checkpoint" in result else result["model"]
            return self._order.index(name) if name in self._order else -1

        return in_order(sorted(self._results.values(), key=rank))


def _is_alike(result: Result, benchmark: Benchmark) -> bool:
    """Whether it has the benchmark's rows, put and scored in the same way."""
    if is_supervised(result):
        benchmark = TranslatorExaminer.adapt(benchmark)
    protocol = benchmark.protocol
    keys = protocol.keys() - _MAY_DIFFER
    has_the_rows = "not_run" in result or result["examples"] == len(benchmark.cases)
    return has_the_rows and all(result["protocol"].get(key) == protocol[key] for key in keys)
