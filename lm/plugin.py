"""All that a plug-in needs: decorators that add a part by name, and the types to build it from.

`lm --plugin FILE.py` imports such a file. In Python, import it before calling lm.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from lm.config.base import Section as Settings
from lm.config.geometry import Geometry
from lm.config.model import ModelConfig
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.evaluation.measures import accuracy, percentage
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, Task, TaskData
from lm.evaluation.tasks import register_task
from lm.evaluation.tasks.answering import Question, ShortAnswer
from lm.evaluation.tasks.choice import Choices, MultipleChoice, after_prompt
from lm.evaluation.tasks.language import Perplexity, scored_text
from lm.ingest.readers.rows import Row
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
    "BIAS",
    "FROM_STREAM",
    "GAIN",
    "NO_DROPOUT",
    "TO_STREAM",
    "Auxiliary",
    "Batch",
    "Case",
    "Causal",
    "Choices",
    "DatasetRow",
    "Dropout",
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
    "Perplexity",
    "Prompter",
    "Query",
    "Question",
    "Role",
    "Row",
    "Seeds",
    "Settings",
    "ShortAnswer",
    "Task",
    "TaskData",
    "Tokenizer",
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
    "task",
]

Part = TypeVar("Part")


def objective(name: str, settings: type[Settings] | None = None) -> Callable[[Part], Part]:
    """Adds a subclass of `Objective`, which `train.objective=NAME` then chooses."""
    return _registering(OBJECTIVES, Objective, name, settings)


def optimizer(name: str, settings: type[Settings] | None = None) -> Callable[[Part], Part]:
    """Adds a subclass of `Optimizer`, which `optimizer.name=NAME` then chooses."""
    return _registering(OPTIMIZERS, Optimizer, name, settings)


def task(name: str) -> Callable[[Part], Part]:
    """Adds a subclass of `Task`, which `--tasks NAME` and `log.tasks=NAME` then choose."""
    if not isinstance(name, str):
        raise TypeError('The decorator needs the name of the task, as in ("mine").')

    def register(part: Part) -> Part:
        if not (isinstance(part, type) and issubclass(part, Task)):
            raise TypeError(f"The task {name} must be a subclass of Task.")
        register_task(name, part())
        return cast(Part, part)

    return register


def feed_forward(name: str, settings: type[Settings] | None = None) -> Callable[[Part], Part]:
    """Adds a subclass of `FeedForward`, which `model.feed_forward=NAME` then chooses."""
    return _registering(FEED_FORWARD_LAYERS, FeedForward, name, settings)


def mask(name: str, settings: type[Settings] | None = None) -> Callable[[Part], Part]:
    """Adds a subclass of `MaskRule`, which `model.mask=NAME` then chooses."""
    return _registering(MASK_RULES, MaskRule, name, settings)


def _registering(
    registry: Registry[Any], base: type, name: str, settings: type[Settings] | None
) -> Callable[[Part], Part]:
    if not isinstance(name, str):
        raise TypeError(f'The decorator needs the name of the {registry.kind}, as in ("mine").')

    def register(part: Part) -> Part:
        if not (isinstance(part, type) and issubclass(part, base)):
            raise TypeError(f"The {registry.kind} {name} must be a subclass of {base.__name__}.")
        registry.register(name, part, settings)
        return part

    return register
