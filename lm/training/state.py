"""All that a step hands to the next one, and that a checkpoint holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from lm.config.model import ModelConfig
from lm.model.heads import is_classifier
from lm.model.lora import ADAPTER, is_adapter
from lm.model.parameters import Parameters, role_of
from lm.model.roles import Role

# Before the names of the starting weights, where an objective has the run keep a copy of them.
REFERENCE = "reference."


class TrainState(NamedTuple):
    parameters: Parameters  # those that are trained
    optimizer: optax.OptState  # its running averages of their gradients
    frozen: Parameters


def is_of_the_base(name: str) -> bool:
    """Under LoRA, whether a parameter comes from the model that is adapted."""
    return not (is_adapter(name) or is_classifier(name))


def reference_in(parameters: Parameters) -> Parameters:
    """The starting weights: the copy, or under LoRA, the model without its adapters."""
    copy = {n.removeprefix(REFERENCE): x for n, x in parameters.items() if n.startswith(REFERENCE)}
    return copy or {name: x for name, x in parameters.items() if not is_adapter(name)}


def role_in_state(model: ModelConfig, name: str) -> Role:
    """Of any trained or frozen array, which may be an adapter or a copy of a starting weight."""
    return ADAPTER if is_adapter(name) else role_of(model, name.removeprefix(REFERENCE))


def named_state(state: optax.OptState) -> dict[str, Any]:
    """The state as `mu.NAME`, `nu.NAME` and `count`, so checkpoints outlive Optax's own layout."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def map_state(function: Callable[[str, Any], Any], state: optax.OptState) -> optax.OptState:
    """Applies `function(name, leaf)`, with the names of `named_state`."""
    return jax.tree.map_with_path(lambda path, leaf: function(_name(path), leaf), state)


def parameter_of(entry: str) -> str:
    """The parameter whose shape an entry of the optimizer's state has."""
    return entry.partition(".")[2]


def _name(path: tuple[Any, ...]) -> str:
    """Every group's count is the same, so one name serves them all."""
    *_, field, last = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    return "count" if last == "count" else f"{'mu' if field == 'trace' else field}.{last}"
