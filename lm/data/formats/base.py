"""What an example format is: all that depends on what a run's rows hold."""

import sys
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.data.corpus import Datasets, ValidationSet, datasets_of
from lm.data.datasets import Dataset
from lm.data.leaks.stream import TokenStream
from lm.data.store.manifest import SourceTokens, Store
from lm.data.store.schema import Contents
from lm.errors import UserError
from lm.ingest.readers.templates import check_template
from lm.ingest.readers.text import check_encoding
from lm.ingest.sources.base import Reading
from lm.ingest.summary import Summary
from lm.registry import hash_of_code
from lm.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Fitting:
    """What a format may go by when it fits a run's settings to its corpus."""

    asked: Collection[str] = ()  # the settings that the user gave
    has_begun: bool = False  # The run keeps what was fitted when it began.
    is_branch: bool = False  # It keeps its parent's rows.
    start: ModelConfig | None = None  # the model that --init names


class Stretch(NamedTuple):
    """A part of what `lm inspect` shows of a document or an example."""

    text: str
    is_scored: bool


class ExampleFormat(Reading):
    """As a `Reading`, it has its options and its columns. The rest follows a corpus from there."""

    # A store records these two. Formats that can train on one another's stores share a name.
    name: ClassVar[str]
    contents: ClassVar[Contents]
    # The settings that `fit` may choose. A command that resumes a run need not repeat them.
    fitted_settings: ClassVar[tuple[str, ...]] = ()
    # Those of them that a branch fits again, if it changes the data or the batch.
    row_settings: ClassVar[tuple[str, ...]] = ()
    # Those that define its task, beside the ones that are fixed for every run.
    fixed_settings: ClassVar[tuple[str, ...]] = ()
    how_to_give: ClassVar[str] = "text to train on. Name a file or a folder with --data"
    nothing_found: ClassVar[str] = "There is no text in"
    # Whether a plan must tokenize the corpus to know its rows.
    is_packed: ClassVar[bool] = False
    takes_text: ClassVar[bool] = False  # Whether rows of `data.text` can stand beside its own.

    # Its options

    def check(self) -> None:
        data = self.data
        check_encoding(data.encoding)
        for option in ("template", "prompt", "answer"):
            if (template := getattr(data, option)) is not None:
                check_template(template, f"--{option}")
        if data.text and not self.takes_text:
            raise UserError("data.text goes with a causal model's conversations or answers.")
        if data.second_column and not data.label:
            raise UserError("--second-column is for a classifier, so it needs --label.")

    def refuse_options(self, keys: Sequence[str], why: str) -> None:
        """`why` is the message, with {} for the flag."""
        for key in keys:
            if getattr(self.data, key):
                raise UserError(why.format("--" + key.replace("_", "-")))

    def check_can_be_divided(self, flag: str) -> None:
        """Refuses an option of `lm prepare` that divides the work among workers."""

    def starting_from(self, model: ModelConfig | None) -> Self:
        """With what it takes over from the model that --init names."""
        return self

    def check_options_were_used(self, summary: Summary) -> None:
        """For once the sources are read. If reading stopped early, there is no telling."""
        if not summary.reached_max_tokens and (problem := self.unused_option(summary)):
            raise UserError(f"{problem} Correct the option, or leave it out.")

    def unused_option(self, summary: Summary) -> str | None:
        if self.data.column and not summary.columns:
            return "--column was not used, since no file was read as a table."
        return None

    def warnings(self) -> list[str]:
        """Of options that are most likely a mistake. The store keeps them."""
        return []

    def nothing_in(self, notes: Sequence[str]) -> UserError:
        """`notes` say what was passed over."""
        names = ", ".join(self.data.names)
        return UserError("\n".join([f"{self.nothing_found} {names}.", *notes]))

    # Its store

    def key_options(self) -> dict[str, Any]:
        """All that its tokens depend on, beside the sources, `data` and the tokenizer."""
        code = [_hash_of_code(each) for each in type(self).__mro__ if _is_of_a_plugin(each)]
        return {"format": code} if code else {}

    def with_own_tokens(self, of_a_run: Tokenizer) -> Tokenizer:
        """A run's tokenizer, with any tokens that its model gains by being tuned on this format."""
        return of_a_run

    def tokenizer_for(self, tokenizer: Tokenizer) -> Tokenizer:
        """The one that its store is made with, and that a run then keeps."""
        return tokenizer

    def tokenizer_key(self, tokenizer: Tokenizer) -> list[object]:
        """All of a tokenizer that its tokens depend on."""
        return [tokenizer.fingerprint]

    def check_store(self, store: Store, is_used_alone: bool) -> None:
        """Refuses a store that was given as a source, if it cannot train on that."""
        if store.example_format == self.name:
            return
        if store.example_format in _ONLY_FOR:
            raise UserError(f"{store.folder} {_ONLY_FOR[store.example_format]}")
        raise UserError(
            f"{store.folder} holds {store.example_format}, and this needs {self.name}. Give the "
            "table that it was made from."
        )

    def would_make(self, store: Store) -> bool:
        """Whether a store was made as it would make one."""
        return store.example_format == self.name

    @abstractmethod
    def reuse(self, store: Store, tokenizer: Tokenizer, is_copied: bool) -> Store | None:
        """A run's only source as its corpus, or None if a new store must be made from that."""

    def estimated_epoch(self, tokens: int, examples: int, padded_to: int) -> int:
        """The tokens of an epoch, from those of the text. `padded_to` is a prediction's share."""
        return tokens

    def how_to_train(self, store: str) -> list[str]:
        """The words after `lm train` that `lm prepare` suggests."""
        return ["small"]

    @abstractmethod
    def shown(
        self, stream: TokenStream, store: Store, run: Config | None
    ) -> Iterator[list[Stretch]]:
        """Each document or example, decoded. With a `run`, as its rows cut or leave them out."""

    # Its rows

    def fit(self, config: Config, store: Store, fitting: Fitting) -> Config:
        return config

    def for_longer_context(self, config: Config) -> Config:
        """For a run that lengthens its starting model's context. Examples set their own rows."""
        return config

    def fit_unread(self, config: Config) -> tuple[Config, list[str]]:
        """For a plan that cannot tokenize the corpus: likely settings, and notes that say so."""
        return config, []

    def datasets(self, store: Store, config: Config, window: int) -> Datasets:
        """`window` is how many of the store's tokens a row holds."""
        return datasets_of(self, store, config, window)

    @abstractmethod
    def training_rows(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> Dataset: ...

    @abstractmethod
    def validation_set(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> ValidationSet: ...

    @abstractmethod
    def check_rows(self, training: Any, held_out: Any, store: Store, config: Config) -> list[str]:
        """Refuses too few of those that the last two methods made. It gives lines for the plan."""

    def epoch_tokens(self, source: SourceTokens, rows: Dataset, window: int) -> int:
        """With any padding."""
        return len(rows) * window


# What to say of a store of lm's own formats, when another format is asked for.
_ONLY_FOR = {
    "text": "is a store of documents, which have no answers. Give the table that it was made from.",
    "answers": (
        "is a store of examples. It must be a run's only source, with the instruct preset or "
        "--answers-only."
    ),
    "labels": "holds labelled texts. It must be a classifier's only source.",
}


def refuse_company(store: Store) -> UserError:
    """For a store of examples that is one of several sources."""
    reason = _ONLY_FOR.get(store.example_format, "holds examples. It must be a run's only source.")
    return UserError(f"{store.folder} {reason}")


def _is_of_a_plugin(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("lm", *sys.stdlib_module_names)


@cache
def _hash_of_code(kind: type) -> str:
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return f"{kind.__qualname__} {hash_of_code(path)}"
