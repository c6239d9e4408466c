"""What one command will train: a run, its settings, and what it starts from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lm.config.schema import Config, Request
from lm.data.formats.base import ExampleFormat, Fitting
from lm.data.store.manifest import Store
from lm.errors import Caution, UserError
from lm.exchange.models import StoredModel
from lm.objectives import objective_of
from lm.runs.folder import RunFolder
from lm.runs.record import Corpus
from lm.tokenizer.base import Tokenizer
from lm.training.setup import branch, lineage, own_tokens


@dataclass(frozen=True)
class Launch:
    config: Config
    request: Request
    run: RunFolder
    origin: StoredModel | None  # the model to start from, unless the run has started already
    tokenizer: Tokenizer | None  # if the run or that model has one already
    fork: branch.Fork | None = None  # the checkpoint to branch from, unless that is done
    first_step: int = 0  # at which a branch leaves its parent
    dial_notes: Sequence[str] = ()
    dial_warnings: Sequence[Caution] = ()  # that are known before the corpus is prepared

    @property
    def awaits_the_dial(self) -> bool:
        """Whether some settings are stand-ins until `choosing.py` has seen the corpus."""
        return self.config.dial.chooses and not (self.fork or self.run.has_begun())

    @property
    def lacks_text(self) -> bool:
        """Whether the dial has warned that the corpus is too small."""
        return any(isinstance(note, Caution) for note in self.dial_notes)

    @property
    def starting_run(self) -> RunFolder | None:
        """The run whose weights it has yet to take over, by --branch or by --init."""
        start = self.fork or self.origin
        return start.run if start else None

    @property
    def began_in_float32(self) -> bool:
        """Of the run that it resumes, or the parent that it branches from."""
        run = self.fork.run if self.fork else self.run
        if not run.has_begun() or not run.steps():
            return False
        starts = run.record().starts
        return not starts or starts[0]["precision"] == "float32"

    @property
    def fitting(self) -> Fitting:
        start = self.origin.config if self.origin else None
        return Fitting(self.request.keys, self.run.has_begun(), self.fork is not None, start)

    @property
    def example_format(self) -> ExampleFormat:
        start = self.origin.config if self.origin else None
        return objective_of(self.config).example_format.starting_from(start)

    @contextmanager
    def explaining_sources(self) -> Iterator[None]:
        """A branch may fail on a file that its command never named."""
        try:
            yield
        except UserError as error:
            if self.fork and "data.sources" not in self.request.keys and type(error) is UserError:
                raise branch.other_text(self.fork, error) from None
            raise

    def earlier(self) -> list[Corpus]:
        """The corpora that its starting weights were trained on, as far as runs record them."""
        if self.run.has_begun():
            return self.run.record().earlier
        return lineage.corpora_of(self.starting_run) if self.starting_run else []

    def sampling(self) -> dict[str, Any]:
        """The defaults for sampling that its starting model came with."""
        if self.fork:
            return self.fork.run.record().sampling
        return self.origin.generation.for_a_run() if self.origin else {}

    def own_store(self) -> Store | None:
        """The store to go on with as it is: the run's own, or a new branch's parent's."""
        if self.fork:
            return own_tokens.own_store(self.fork.run, self.example_format)
        return own_tokens.own_store(self.run, self.example_format) if self.run.has_begun() else None

    def notes(self) -> list[str]:
        return branch.describe(self.fork, self.config) if self.fork else list(self.dial_notes)
