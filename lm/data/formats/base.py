"""What an example format is: all that depends on what a run's rows hold."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.data.store.manifest import Store


@dataclass(frozen=True)
class Fitting:
    """What a format may go by when it fits a run's settings to its corpus."""

    asked: Collection[str] = ()  # the settings that the user gave
    has_begun: bool = False  # The run keeps what was fitted when it began.
    is_branch: bool = False  # It keeps its parent's rows.
    start: ModelConfig | None = None  # the model that --init names


class ExampleFormat:
    # The settings that `fit` may choose. A command that resumes a run need not repeat them.
    fitted_settings: ClassVar[tuple[str, ...]] = ()
    # Those that define its task, beside the ones that are fixed for every run.
    fixed_settings: ClassVar[tuple[str, ...]] = ()
    how_to_give: ClassVar[str] = "text to train on. Name a file or a folder with --data"
    # Whether a plan must tokenize the corpus to know its rows.
    is_packed: ClassVar[bool] = False

    def fit(self, config: Config, store: Store, fitting: Fitting) -> Config:
        return config

    def fit_unread(self, config: Config) -> tuple[Config, list[str]]:
        """For a plan that cannot tokenize the corpus: likely settings, and notes that say so."""
        return config, []
