"""All that the training step must know of other devices. On one device, that is nothing."""

from collections.abc import Callable
from typing import TypeVar

import jax
import optax
from jaxtyping import Array, Float

from lm.model.attention import Attend
from lm.model.parameters import Parameters

Tree = TypeVar("Tree")


def by_name(function: Callable[[str, Array], Array], tree: Tree) -> Tree:
    """Applies `function(name, leaf)` to parameters, gradients or updates."""
    mapped: Tree = jax.tree.map_with_path(lambda path, leaf: function(path[0].key, leaf), tree)
    return mapped


class Sharing:
    """`pmap.py` overrides the sums and the parts, and `mesh.py` the hints to the compiler."""

    def total(self, share: Tree) -> Tree:
        """The sum over all devices."""
        return share

    def part(self, name: str, whole: Array) -> Array:
        """The part of a parameter that this device updates."""
        return whole

    def whole(self, name: str, part: Array) -> Array:
        return part

    def total_part(self, name: str, share: Array) -> Array:
        """This device's part of a gradient's sum over all devices."""
        return self.part(name, self.total(share))

    def norm(self, parts: Parameters) -> Float[Array, ""]:
        return optax.tree.norm(parts)  # type: ignore[no-any-return]

    def on_whole(self, function: Callable[[Array], Array], name: str, part: Array) -> Array:
        return self.part(name, function(self.whole(name, part)))

    def by_rows(self, x: Float[Array, "tokens _"], *, split_columns: bool = False) -> Array:
        """Keeps each token's activations on the devices that have its sequence."""
        return x

    def on_each_device(self, kernel: Attend) -> Attend:
        """For a kernel that the compiler cannot divide by itself."""
        return kernel


UNSHARED = Sharing()
