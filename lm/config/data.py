"""The settings that say what to train on, and how to read it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveInt

from lm.config.addresses import without_secrets
from lm.config.base import OneOrMany, Section, Words, by_commas
from lm.config.rules import Fixed, Inherited, OfCorpus, OfReading, Paths

Sources = str | Path | Sequence[str | Path]
Name = str | tuple[str, str]  # a SOURCE, or two files of pairs
_EXAMPLES_TO_TEXT = 3  # the ratio of their tokens, where no weights are given


def listed(sources: Sources) -> list[str]:
    return [str(each) for each in ([sources] if isinstance(sources, str | Path) else sources)]


class DataConfig(Section):
    sources: OfCorpus[Paths[OneOrMany]] = ()
    """The files, folders, addresses, data sets or token stores to train on. Its flag is
    `--data`."""
    tokenizer: Inherited[Paths[str]] = "bpe:4096"
    """`bpe:SIZE` trains a tokenizer of that size on the corpus. The other choices are `char`,
    `bytes`, `gpt2`, and a model or a token store whose tokenizer is to be used."""
    val: OfCorpus[Paths[OneOrMany]] = ()
    """Sources to validate on. If there are none, a share of the training data is held out."""
    max_tokens: OfReading[PositiveInt | None] = None
    """Reading stops after this many tokens. If unset, everything is read."""
    column: OfReading[str | None] = None
    """The column that holds a table's text. If unset, lm looks for it."""
    encoding: OfReading[str | None] = None
    """The encoding of files that are not in Unicode. If unset, lm works it out."""
    split_on: OfReading[Annotated[str, Field(min_length=1)] | None] = None
    """A marker in the text at which a new document starts."""
    exclude: OfReading[Paths[OneOrMany]] = ()
    """Glob patterns for the files and folders to leave out."""
    skip_broken: OfReading[bool] = False
    """Whether broken rows are listed and skipped. If false, one of them is an error."""
    template: OfReading[str | None] = None
    """A template that makes one document from several columns of a row."""
    extract: OfReading[bool] = True
    """Whether the text is taken out of web pages, notebooks and the like. If false, their markup is
    read as it is."""
    prompt: OfCorpus[str | None] = None
    """A template for the prompt. With it, each row is an example, and only its answer carries a
    loss."""
    answer: OfCorpus[str | None] = None
    """A template for each example's answer."""
    pairs: OfReading[Paths[tuple[str, str] | None]] = None
    """Two files of examples, aligned by line: the first has the prompts, and the second their
    answers."""
    val_pairs: OfReading[Paths[tuple[str, str] | None]] = None
    """Two such files to validate on."""
    answers_only: OfCorpus[bool] = False
    """Whether conversations are read as examples, with the loss on the answers alone, and not as
    documents. With `--init`, lm sets this for you."""
    ignore_columns: OfReading[Words] = ()
    """Fields of the examples that have no bearing on what is learned, and may be left unread."""
    second_column: OfCorpus[str | None] = None
    """The column of the second text, for a classifier of pairs of texts."""
    label: OfCorpus[str | None] = None
    """The column that holds a classifier's labels."""
    weights: Fixed[
        Annotated[tuple[NonNegativeFloat, ...], pydantic.BeforeValidator(by_commas)]
    ] = ()
    """Each source's share of the training tokens, such as `6,3,1`. If empty, the shares follow the
    sources' sizes."""
    text: OfCorpus[Paths[OneOrMany]] = ()
    """Sources of plain text to mix with the examples, so that a tuned model does not forget it.
    With `--init`, lm moves here each `--data` that holds text, if another holds examples."""
    text_weights: Fixed[
        Annotated[tuple[NonNegativeFloat, ...], pydantic.BeforeValidator(by_commas)]
    ] = ()
    """The weights of the sources in `data.text`, on the scale of `data.weights`. Give both or
    neither. With neither, the text has a quarter of the tokens."""

    @property
    def weights_of_text(self) -> tuple[float, ...]:
        return self.text_weights or (1,) * len(self.text)

    @property
    def all_weights(self) -> tuple[float, ...]:
        """Of the sources, and then of the text that is mixed in."""
        if not self.text:
            return self.weights
        own = self.weights or (_EXAMPLES_TO_TEXT * sum(self.weights_of_text),)
        return (*own, *self.weights_of_text)

    @property
    def training(self) -> list[Name]:
        return [*self.sources, self.pairs] if self.pairs else list(self.sources)

    @property
    def held_out(self) -> list[Name]:
        return [*self.val, self.val_pairs] if self.val_pairs else list(self.val)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.sources, *(self.pairs or ()))

    @pydantic.field_validator("sources", "val", "pairs", "val_pairs", "text", mode="before")
    @classmethod
    def _split_off_secrets(cls, names: object) -> object:
        """Here, so that nothing which stores or shows settings ever has them."""
        if isinstance(names, list | tuple):
            return [cls._split_off_secrets(name) for name in names]
        return without_secrets(names) if isinstance(names, str) else names

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and not any(self.weights):
            raise ValueError("data.weights are all 0")
        if self.text_weights and len(self.text_weights) != len(self.text):
            raise ValueError("data.text_weights needs one number for each source in data.text")
        if self.text and bool(self.weights) != bool(self.text_weights):
            raise ValueError("with text mixed in, give both data.weights and data.text_weights")
        if self.text and len(self.training) > 1 and not self.weights:
            raise ValueError("to mix text with several sources of examples, give data.weights")
        return self
