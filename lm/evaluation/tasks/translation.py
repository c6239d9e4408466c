"""WMT 2014 news translation, between French and English."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lm.evaluation.fingerprints import hashed_as
from lm.evaluation.metrics import translation_measures, translation_signatures
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, Measures, Prediction, Task, TaskData, TaskOptions
from lm.inference.requests import Generation
from lm.ingest.readers.rows import Row

_SHOT_SPACING = 100  # in rows
LANGUAGES = {"fr": "French", "en": "English"}


@hashed_as("Pair(source={}, target={})")
class Pair(NamedTuple):
    source: str
    target: str


class Translation(Task[Pair, Generation]):
    data = TaskData("wmt14_fr_en", "test", "wmt/wmt14", "fr-en")
    shot_data = TaskData("wmt14_fr_en", "validation", "wmt/wmt14", "fr-en")
    default_shots = 8
    max_tokens = 128
    is_translation = True

    def __init__(self, source: str, target: str):
        self.name = f"wmt14_{source}_{target}"
        self.columns = (f"translation.{source}", f"translation.{target}")
        original, wanted = LANGUAGES.get(source, source), LANGUAGES.get(target, target)
        self.lead = f"{original}: "
        self.cue = f"\n{wanted}:"
        self.title = "Translation"
        self.dataset = f"WMT-14 {original}-{wanted}"
        self.about = (
            f"The model translates sentences of news from {original} into {wanted}, and each is "
            "compared with a translator's."
        )

    def parse(self, row: Row) -> Pair:
        return Pair(*map(row.text, self.columns))

    def pick_shots(self, pool: Sequence[Pair], count: int) -> Sequence[Pair]:
        # Neighbouring rows come from one article, so the examples are spread out.
        return pool[:: min(_SHOT_SPACING, len(pool) // count)][:count]

    def ask(self, case: Case[Pair], prompter: Prompter) -> list[Query]:
        if not case.shots:
            return [prompter.answer(self.lead + case.example.source, self.cue, self.max_tokens)]
        solved = [f"{shot.source} = {shot.target}\n" for shot in case.shots]
        return [prompter.answer(case.example.source, " =", self.max_tokens, examples=solved)]

    def judge(
        self, case: Case[Pair], queries: Sequence[Query], answers: Sequence[Generation]
    ) -> Prediction:
        return {
            "prompt": queries[0].prompt,
            "generation": answers[0].text.strip(),
            "reference": case.example.target,
            "original": case.example.source,
        }

    def measure(self, predictions: Sequence[Prediction], output: str = "generation") -> Measures:
        references = [p["reference"] for p in predictions]
        return translation_measures([p[output] for p in predictions], references, self.script)

    def baselines(self, predictions: Sequence[Prediction]) -> dict[str, Measures]:
        return {"copy the source": self.measure(predictions, "original")}

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        with_examples = "{source} = {target}\n for each example, then {source} ="
        return {
            "prompt": f"{self.lead}{{source}}{self.cue}" if options.shots == 0 else with_examples,
            "decoding": f"greedy, {self.max_tokens} tokens, to a newline",
            "scoring": "sacreBLEU's corpus BLEU and chrF",
            "signatures": translation_signatures(self.script),
        }

    def source(self, example: Pair) -> str:
        return example.source

    def references(self, example: Pair) -> Sequence[str]:
        return [example.target]

    def text(self, example: Pair) -> str:
        return f"{example.source}\n{example.target}"
