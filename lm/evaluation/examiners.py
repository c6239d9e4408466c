"""How a benchmark is put to each kind of model that writes text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

from lm.config.kinds import CAUSAL, ENCODER_DECODER, ModelKind, check_use, kind_of
from lm.errors import UserError
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.results import SUPERVISED
from lm.evaluation.task import Benchmark, Case, Task, TaskOptions
from lm.evaluation.tasks import DEMO_TASKS, PAPER_TASKS
from lm.inference.handle import ModelHandle
from lm.inference.prompting import Translating, prompting_for
from lm.inference.requests import GenerationRequest

_USUAL_SHARE = 1 / 4  # of its most tokens, that an answer takes if something ends it


class NoTranslation(UserError):
    """A task that an encoder-decoder cannot take."""


class Examiner:
    """A language model takes any task, through the task's own prompt."""

    default_tasks: ClassVar[Sequence[str]] = PAPER_TASKS
    demo_tasks: ClassVar[Sequence[str]] = DEMO_TASKS

    def __init__(self, model: ModelHandle):
        self.prompter = Prompter(model.tokenizer, model.config.context)

    @classmethod
    def checked(cls, tasks: Sequence[Task[Any, Any]], options: TaskOptions) -> TaskOptions:
        """The options of an evaluation in which all models are of this kind."""
        return options

    @classmethod
    def adapt(cls, benchmark: Benchmark) -> Benchmark:
        """The benchmark as such a model takes it."""
        return benchmark

    def ask(self, task: Task[Any, Any], case: Case[Any]) -> list[Query]:
        return task.ask(case, self.prompter)

    def expected_tokens(self, request: GenerationRequest) -> float:
        return request.max_tokens * _USUAL_SHARE if request.stop else request.max_tokens


class TranslatorExaminer(Examiner):
    """An encoder-decoder was trained to translate, and does nothing else. It gets only sources."""

    default_tasks = demo_tasks = ("wmt14_fr_en",)

    def __init__(self, model: ModelHandle):
        super().__init__(model)
        self._prompting = cast(Translating, prompting_for(model))

    @classmethod
    def checked(cls, tasks: Sequence[Task[Any, Any]], options: TaskOptions) -> TaskOptions:
        _require_translations(tasks)
        if options.shots:
            raise UserError("An encoder-decoder takes no solved examples. Leave out --shots.")
        return replace(options, shots=0)

    @classmethod
    def adapt(cls, benchmark: Benchmark) -> Benchmark:
        protocol = {
            "prompt": "the source alone, put as in training",
            "decoding": "greedy, to the end token",
            "shots": 0,
            "setting": SUPERVISED,
        }
        cases = [replace(case, shots=()) for case in benchmark.cases]
        return replace(benchmark, cases=cases, protocol=benchmark.protocol | protocol)

    def ask(self, task: Task[Any, Any], case: Case[Any]) -> list[Query]:
        _require_translations([task])
        return [self.prompter.translation(self._prompting.source_tokens(task.source(case.example)))]

    def expected_tokens(self, request: GenerationRequest) -> float:
        return request.max_tokens * _USUAL_SHARE


def _require_translations(tasks: Sequence[Task[Any, Any]]) -> None:
    # CORE's tasks go by the one name.
    if others := dict.fromkeys(t.name.partition("/")[0] for t in tasks if not t.is_translation):
        raise NoTranslation(
            f"An encoder-decoder only translates, so it cannot take {', '.join(others)}. Choose "
            "wmt14_fr_en or wmt14_en_fr, or for your own pairs, use `lm score --generate`."
        )


EXAMINERS: dict[ModelKind, type[Examiner]] = {CAUSAL: Examiner, ENCODER_DECODER: TranslatorExaminer}


def examiner_for(model: ModelHandle) -> Examiner:
    check_use(model.name, model.config, "continue text")
    return EXAMINERS[kind_of(model.config)](model)
