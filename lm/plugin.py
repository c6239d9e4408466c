"""All that a plug-in needs: decorators that add a part by name, and the types to build it from.

`lm --plugin FILE.py` imports such a file. In Python, import it before calling lm.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from lm.config.base import Section as Settings
from lm.config.geometry import Geometry
from lm.config.model import ModelConfig
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.data.formats.base import ExampleFormat
from lm.data.formats.prompted import Prompted
from lm.data.formats.records import Example
from lm.data.names import register_source
from lm.data.packing import Packed
from lm.data.token_records import ANSWER, SECOND, Counts, RecordSizes, TokenRecord
from lm.errors import UserError
from lm.evaluation.measures import accuracy, percentage
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, Task, TaskData
from lm.evaluation.tasks import register_task
from lm.evaluation.tasks.answering import Question, ShortAnswer
from lm.evaluation.tasks.choice import Choices, MultipleChoice, after_prompt
from lm.evaluation.tasks.language import Perplexity, scored_text
from lm.ingest.readers.rows import Row
from lm.ingest.readers.tables import CellReader, register_table_format
from lm.ingest.sources.row_source import RowSource
from lm.model.feed_forward import FEED_FORWARD_LAYERS, FeedForward
from lm.model.layers import ACTIVATIONS, NO_DROPOUT, Dropout, linear
from lm.model.masks import MASK_RULES, Mask, MaskRule
from lm.model.roles import BIAS, FROM_STREAM, GAIN, TO_STREAM, Role, parameter
from lm.model.side_inputs import Auxiliary
from lm.objectives import OBJECTIVES
from lm.objectives.base import Forward, Objective
from lm.objectives.causal import Causal
from lm.objectives.cross_entropy import Loss
from lm.optimizers import OPTIMIZERS
from lm.optimizers.base import MapMatrices, Optimizer
from lm.registry import Registry
from lm.tokenizer.base import Tokenizer

__all__ = [
    "ACTIVATIONS",
    "ANSWER",
    "BIAS",
    "FROM_STREAM",
    "GAIN",
    "NO_DROPOUT",
    "SECOND",
    "TO_STREAM",
    "Auxiliary",
    "Batch",
    "Case",
    "Causal",
    "Choices",
    "Counts",
    "DatasetRow",
    "Dropout",
    "Example",
    "ExampleFormat",
    "FeedForward",
    "Forward",
    "Geometry",
    "Loss",
    "MapMatrices",
    "Mask",
    "MaskRule",
    "ModelConfig",
    "MultipleChoice",
    "Objective",
    "Optimizer",
    "Packed",
    "Perplexity",
    "Prompted",
    "Prompter",
    "Query",
    "Question",
    "RecordSizes",
    "Role",
    "Row",
    "RowSource",
    "Seeds",
    "Settings",
    "ShortAnswer",
    "Task",
    "TaskData",
    "TokenRecord",
    "Tokenizer",
    "UserError",
    "accuracy",
    "after_prompt",
    "feed_forward",
    "linear",
    "mask",
    "objective",
    "optimizer",
    "parameter",
    "percentage",
    "scored_text",
    "source",
    "table_format",
    "task",
]

PartT = TypeVar("PartT")


def objective(name: str, settings: type[Settings] | None = None) -> Callable[[PartT], PartT]:
    """Adds a subclass of `Objective`, which `train.objective=NAME` then chooses."""
    return _registering(OBJECTIVES, Objective, name, settings)


def optimizer(name: str, settings: type[Settings] | None = None) -> Callable[[PartT], PartT]:
    """Adds a subclass of `Optimizer`, which `optimizer.name=NAME` then chooses."""
    return _registering(OPTIMIZERS, Optimizer, name, settings)


def task(name: str) -> Callable[[PartT], PartT]:
    """Adds a subclass of `Task`, which `--tasks NAME` and `log.tasks=NAME` then choose."""
    return _decorator("task", Task, name, lambda part: register_task(name, part()))


def feed_forward(name: str, settings: type[Settings] | None = None) -> Callable[[PartT], PartT]:
    """Adds a subclass of `FeedForward`, which `model.feed_forward=NAME` then chooses."""
    return _registering(FEED_FORWARD_LAYERS, FeedForward, name, settings)


def mask(name: str, settings: type[Settings] | None = None) -> Callable[[PartT], PartT]:
    """Adds a subclass of `MaskRule`, which `model.mask=NAME` then chooses."""
    return _registering(MASK_RULES, MaskRule, name, settings)


def source(prefix: str) -> Callable[[PartT], PartT]:
    """Adds a subclass of `RowSource`, which `--data PREFIX:ADDRESS` then chooses."""
    return _decorator("source", RowSource, prefix, partial(register_source, prefix))


def table_format(ending: str) -> Callable[[CellReader], CellReader]:
    """Adds a function that reads files named `*.ENDING`: from their bytes, a dict for each row."""
    if not isinstance(ending, str):
        raise TypeError('The decorator needs the ending of the files, as in ("avro").')

    def register(read: CellReader) -> CellReader:
        register_table_format(ending, read)
        return read

    return register


def _registering(
    registry: Registry[Any], base: type, name: str, settings: type[Settings] | None
) -> Callable[[PartT], PartT]:
    return _decorator(
        registry.kind, base, name, partial(registry.register, name, settings=settings)
    )


def _decorator(
    kind: str, base: type, name: str, add: Callable[[Any], None]
) -> Callable[[PartT], PartT]:
    """It checks that it is given a subclass of `base`, and hands that to `add`."""
    if not isinstance(name, str):
        raise TypeError(f'The decorator needs the name of the {kind}, as in ("mine").')

    def register(part: PartT) -> PartT:
        if not (isinstance(part, type) and issubclass(part, base)):
            raise TypeError(f"The {kind} {name} must be a subclass of {base.__name__}.")
        add(part)
        return part

    return register
