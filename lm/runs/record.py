"""What a run stores about itself beside its settings. docs/formats.md explains each key."""

from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt
from typing_extensions import TypedDict

from lm.config.addresses import SourceName
from lm.config.schema import Request
from lm.data.template import Template
from lm.records import Record
from lm.registry import PluginRecord

FORMAT_VERSION = 2

StoredProbe = list[float] | str
AUXILIARY_LOSS = "auxiliary_loss"  # Every other probe is named after its part's setting.


class SourceRecord(TypedDict):
    name: SourceName  # as in the metrics
    train_tokens: NonNegativeInt
    validation_tokens: NonNegativeInt


class Corpus(TypedDict, total=False):
    fingerprint: str
    train_tokens: NonNegativeInt
    validation_tokens: NonNegativeInt
    store: str
    reader: int  # the rules by which its text was read and split
    sources: list[SourceName]  # Other runs copy these.
    by_source: list[SourceRecord]
    template: Template
    text: "Corpus"  # that is mixed with its examples


class Start(TypedDict):
    """Where and how training went on from a step."""

    step: NonNegativeInt
    time: str
    versions: dict[str, str]
    devices: list[str]
    hosts: int
    precision: str
    microbatches: int
    attention: str


class Parent(Record):
    """The checkpoint that a branch began from, and what had been done by then."""

    id: str | None  # if it had one then
    path: str  # of its run
    step: NonNegativeInt
    examples: NonNegativeInt  # drawn from the branch's own dataset
    by_source: tuple[NonNegativeInt, ...] = ()  # drawn from each before that, under other weights
    tokens: NonNegativeInt
    seconds: NonNegativeFloat


class Base(Record):
    """The model that a LoRA run adapts."""

    name: str  # on the hub, or a folder as an absolute path
    beside: str | None = None  # that folder from the run's own, in case both are moved
    fingerprint: str  # of its weights' files


class RunRecord(Record):
    format_version: int = FORMAT_VERSION
    id: str
    tokenizer: str  # its fingerprint
    has_saved: bool = False
    id_since: NonNegativeInt = 0  # Anonymous checkpoints up to this step count as its own.
    parent: Parent | None = None
    base: Base | None = None
    init_weights: str | None = None  # the fingerprint of those that --init named, at that time
    corpus: Corpus
    earlier: list[Corpus]  # that its starting weights were trained on, with the first one first
    starts: list[Start] = Field(default=[])
    request: Request
    plugins: list[PluginRecord] = Field(default=[])
    probes: dict[str, StoredProbe] = Field(default={})  # of what the plug-ins computed
    sampling: dict[str, Any] = Field(default={})  # from its start's generation_config.json

    def plugins_for(self, prefix: str) -> list[PluginRecord]:
        """Those that are chosen by settings whose names start so."""
        return [each for each in self.plugins if each.setting.startswith(prefix)]

    def examples_by(self, step: int, batch_size: int) -> int:
        before = self.parent
        return before.examples + (step - before.step) * batch_size if before else step * batch_size

    def tokens_by(self, step: int, tokens_per_step: int) -> int:
        first, tokens = (self.parent.step, self.parent.tokens) if self.parent else (0, 0)
        return tokens + (step - first) * tokens_per_step


class Best(Record):
    """The checkpoint with the lowest validation loss so far."""

    step: NonNegativeInt
    val_loss: float
    stopped_at: int | None = None  # where the run stopped early, having found none better
