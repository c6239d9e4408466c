"""What the files of an evaluation must hold, for the reports to be made from them."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from lm.records import Record


class StoredScores(Record):
    examples: NonNegativeInt
    metrics: dict[str, float | None]
    intervals: dict[str, tuple[float, float] | None]

    @model_validator(mode="after")
    def _has_intervals(self) -> Self:
        if missing := self.metrics.keys() - self.intervals.keys():
            raise ValueError(f"intervals.{min(missing)} is missing")
        return self


class StoredOverlap(Record):
    ngrams: NonNegativeInt
    percent_found: float | None
    rows: list[int]
    without: StoredScores


class Protocol(Record):
    shots: NonNegativeInt
    setting: str
    data: str
    demo: bool


class StoredCheckpoint(Record):
    run: str
    step: NonNegativeInt
    run_id: str | None = None


class StoredResult(StoredScores):
    model: str
    task: str
    parameters: PositiveInt
    protocol: Protocol
    checkpoint: StoredCheckpoint | None = None
    description: str = ""
    shortened: dict[Literal["dropped_examples", "cut_text", "cut_generation"], int] = Field(
        default={}
    )
    baselines: dict[str, StoredScores] = Field(default={})
    by_source: dict[str, StoredScores] = Field(default={})
    versus: dict[str, StoredScores] = Field(default={})
    overlap: StoredOverlap | None = None
    not_run: str = ""
    set_aside: bool = False


class CurvePoint(StoredResult):
    checkpoint: StoredCheckpoint


class StoredPrediction(Record):
    """Its other keys depend on the task."""

    row: NonNegativeInt
