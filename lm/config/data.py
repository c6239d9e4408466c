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


def listed(sources: Sources) -> list[str]:
    return [str(each) for each in ([sources] if isinstance(sources, str | Path) else sources)]


class DataConfig(Section):
    sources: OfCorpus[Paths[OneOrMany]] = ()
    tokenizer: Inherited[Paths[str]] = "bpe:4096"
    val: OfCorpus[Paths[OneOrMany]] = ()
    max_tokens: OfReading[PositiveInt | None] = None
    column: OfReading[str | None] = None
    encoding: OfReading[str | None] = None
    split_on: OfReading[Annotated[str, Field(min_length=1)] | None] = None
    exclude: OfReading[Paths[OneOrMany]] = ()
    skip_broken: OfReading[bool] = False
    template: OfReading[str | None] = None
    extract: OfReading[bool] = True
    prompt: OfCorpus[str | None] = None
    answer: OfCorpus[str | None] = None
    pairs: OfReading[Paths[tuple[str, str] | None]] = None
    val_pairs: OfReading[Paths[tuple[str, str] | None]] = None
    answers_only: OfCorpus[bool] = False
    ignore_columns: OfReading[Words] = ()
    second_column: OfCorpus[str | None] = None
    label: OfCorpus[str | None] = None
    weights: Fixed[
        Annotated[tuple[NonNegativeFloat, ...], pydantic.BeforeValidator(by_commas)]
    ] = ()
    # No setting: `Config` derives it. A prompt and its answer are then two texts, and not one.
    for_encoder: bool = Field(default=False, exclude=True)
    # Likewise: the model's labels, which are classes even if they are spelled as `none` is.
    known_labels: tuple[str, ...] = Field(default=(), exclude=True)

    @property
    def has_examples(self) -> bool:
        """Whether the rows are prompts with answers, or texts with labels, and not documents."""
        return bool(self.answers_only or self.prompt or self.has_pairs or self.label)

    @property
    def text_columns(self) -> tuple[str, ...]:
        """Of a classifier's one text, or its pair."""
        return tuple(filter(None, (self.column, self.second_column)))

    @property
    def has_pairs(self) -> bool:
        """Whether the templates may be left out, for the columns `source` and `target`."""
        return bool(self.pairs or self.val_pairs or self.for_encoder)

    @property
    def training(self) -> list[Name]:
        return [*self.sources, *filter(None, [self.pairs])]

    @property
    def held_out(self) -> list[Name]:
        return [*self.val, *filter(None, [self.val_pairs])]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.sources, *(self.pairs or ()))

    @pydantic.field_validator("sources", "val", "pairs", "val_pairs", mode="before")
    @classmethod
    def _split_off_secrets(cls, names: object) -> object:
        """Here, so that nothing which stores or shows settings ever has them."""
        if isinstance(names, list | tuple):
            return [cls._split_off_secrets(name) for name in names]
        return without_secrets(names) if isinstance(names, str) else names

    @pydantic.model_validator(mode="after")
    def _check_examples(self) -> Self:
        if (self.prompt is None) != (self.answer is None) and not self.has_pairs:
            raise ValueError("--prompt and --answer go together")
        if self.label and self.label in self.text_columns:
            raise ValueError(f"{self.label} cannot be the column of both the texts and the labels")
        if self.second_column and not self.label:
            raise ValueError("--second-column is for a classifier, so it needs --label")
        for key in ("prompt", "pairs", "val_pairs", "answers_only", "template", "split_on"):
            if self.label and getattr(self, key):
                flag = key.replace("_", "-")
                raise ValueError(f"with --label, texts come from --column, and not from --{flag}")
        for key in ("template", "split_on", *["column"] * bool(self.prompt)):
            if getattr(self, key) and self.has_examples:
                flag = key.replace("_", "-")
                raise ValueError(f"--{flag} is for documents, and not for prompts and answers")
        return self

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and not any(self.weights):
            raise ValueError("data.weights are all 0")
        return self
