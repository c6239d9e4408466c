"""What a scorer is: how the examples of one format are read, measured and summed up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from lm.config.base import Precision
from lm.config.schema import Config
from lm.data.corpus import Datasets
from lm.data.formats.base import ExampleFormat
from lm.data.inputs import Inputs
from lm.data.names import label
from lm.data.store.manifest import Store
from lm.errors import UserError, require_at_least
from lm.evaluation.figures import Figures
from lm.evaluation.scoring.seen import Trained
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.inference.requests import GenerationRequest
from lm.ingest.sources.unused import check_exclude
from lm.ingest.summary import Tally

Format = TypeVar("Format", bound=ExampleFormat)
Items = TypeVar("Items")  # all that is scored of one source
Measured = TypeVar("Measured")  # what the model made of those
Advance = Callable[[int], None]


@dataclass(frozen=True)
class ScoreOptions:
    generate: bool = False
    beams: int | None = None
    max_tokens: int | None = None
    limit: int | None = None
    batch_size: int | None = None
    precision: Precision = "auto"
    devices: int | None = None

    def __post_init__(self) -> None:
        require_at_least("--limit", self.limit, 1)
        require_at_least("--batch-size", self.batch_size, 1)
        require_at_least("--beams", self.beams, 1)
        require_at_least("--max-tokens", self.max_tokens, 1)
        if (self.beams or self.max_tokens) and not self.generate:
            raise UserError("--beams and --max-tokens need --generate.")
        GenerationRequest((0,), 1, beams=self.beams or 1)  # It refuses too many.


@dataclass(frozen=True)
class Material(Generic[Items]):
    """What is to be scored."""

    sources: Mapping[str, Items]
    protocol: dict[str, Any]  # Its `scoring` says in words what that is.
    size: float  # for the progress bar, in the units that `measure` advances by. 0 is unknown.
    weights: Mapping[str, float] = field(default_factory=dict)  # With none, all items count alike.
    # To call once all has been read, since a text is read only as it is scored.
    notes: Callable[[], list[str]] = list


class Scorer(ABC, Generic[Format, Items, Measured]):
    def __init__(self, example_format: Format, model: ModelHandle, options: ScoreOptions):
        self.format = example_format
        self.model = model
        self.options = options

    @abstractmethod
    def read_sources(self) -> Material[Items]:
        """Those that the format's options name."""

    @abstractmethod
    def read_validation(self, store: Store, config: Config) -> Material[Items]:
        """`config` is of the run that held them out."""

    @abstractmethod
    def divide(
        self, material: Material[Items], trained: Trained, scratch: Path
    ) -> tuple[Mapping[str, Items], Mapping[str, Items]]:
        """What the model has not seen, and the rest."""

    @abstractmethod
    def measure(self, engine: Engine, items: Items, advance: Advance) -> Measured | None:
        """None if there turn out to be no items."""

    @abstractmethod
    def summarise(self, measured: Sequence[Measured], weights: Sequence[float]) -> Figures: ...

    def add_totals(
        self, figures: Figures, protocol: dict[str, Any], engine: Engine, items: Sequence[Items]
    ) -> None:
        """Adds what is given only for all the sources together."""
        return

    def open_sources(self, tally: Tally) -> dict[str, Inputs]:
        data = self.format.data
        inputs = {label(name): Inputs([name], self.format, tally) for name in data.training}
        check_exclude(data, [text for each in inputs.values() for text in each.text], tally.summary)
        return inputs

    def validation_rows(self, store: Store, config: Config) -> tuple[Datasets, dict[str, float]]:
        """In rows as long as the run's, if the model can take those, and the sources' weights."""
        length = min(config.sequence_length, self.model.config.context)
        datasets = self.format.datasets(
            store, config.changed({"train.sequence_length": length}), length
        )
        if not config.data.weights:
            return datasets, {}
        return datasets, {each.name: each.weight for each in datasets.validation}
