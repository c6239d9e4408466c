"""Putting a state on the devices one array at a time, so that no host ever holds all of it."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from lm.errors import UserError
from lm.model.stacking import is_stacked, stack_layers, stacked_name, unstack_layers
from lm.runtime.allocator import release_freed_memory


class Placement:
    """`wanted` has each array's shape and sharding.

    Arrays may come layer by layer where a scan wants them stacked, or the reverse. `place` shards
    them as they are, with no collective, and `fit` then restacks them on the devices.
    """

    def __init__(self, wanted: Mapping[str, jax.ShapeDtypeStruct]):
        self.wanted = wanted

    def take(self, arrays: Iterable[tuple[str, Any]]) -> dict[str, Array]:
        return self.fit({name: self.place(name, array) for name, array in arrays})

    def zeros(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = ((name, self.wanted[name]) for name in names)
        return self.take((n, np.broadcast_to(np.zeros((), a.dtype), a.shape)) for n, a in wanted)

    def sharding(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        like = next(
            (n for n in (name, stacked_name(name), _first_layer(name)) if n in self.wanted), None
        )
        if like is None:
            raise UserError(f"this run has no use for its {name}")
        sharding: Any = self.wanted[like].sharding
        spec = list(sharding.spec)
        if is_stacked(name) and not is_stacked(like):
            spec = [None, *spec]
        elif is_stacked(like) and not is_stacked(name):
            is_sharded_by_layer = bool(spec and spec[0])
            spec = spec[:1] if is_sharded_by_layer else spec[1:]  # A lone layer shards its rows.
        found = NamedSharding(sharding.mesh, P(*spec))
        try:
            found.shard_shape(shape)
        except ValueError:  # It does not divide.
            return NamedSharding(sharding.mesh, P())
        return found

    def place(self, name: str, array: Any) -> Array:
        """`array` is whole, or has its `sharding` already."""
        sharding = self.sharding(name, array.shape)
        if not (isinstance(array, jax.Array) and array.sharding == sharding):
            indices = sharding.addressable_devices_indices_map(array.shape).items()
            shards = [jax.device_put(np.asarray(array)[index], device) for device, index in indices]
            array = jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
        if sharding.mesh.devices.flat[0].platform == "cpu":
            array = copy_shards(array)  # It may be NumPy's memory, which cannot be donated.
        return jax.block_until_ready(array)  # type: ignore[no-any-return]

    def fit(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """All hosts must call it. It empties `arrays` as it goes, which frees their memory."""
        fitted: dict[str, Array] = {}
        for name, sources in sorted(stack_layers({name: name for name in arrays}, list).items()):
            if isinstance(sources, list) and name not in self.wanted:
                fitted |= {layer: arrays.pop(layer) for layer in sources}
                continue
            if isinstance(sources, list):
                stack = jax.jit(jnp.stack, out_shardings=self.wanted[name].sharding)
                fitted[name] = stack([arrays.pop(layer) for layer in sources]).block_until_ready()
            elif name not in self.wanted:
                layers = list(unstack_layers(name, range(len(arrays[name]))))
                unstack = jax.jit(jnp.unstack, out_shardings=self.wanted[layers[0]].sharding)
                parts = jax.block_until_ready(unstack(arrays.pop(name)))
                fitted |= dict(zip(layers, parts, strict=True))
            else:
                fitted[name] = self._cut(name, arrays.pop(name))
            if is_stacked(name):
                release_freed_memory()  # On a CPU, the holes that it left are the wrong size.
        return fitted

    def _cut(self, name: str, array: Array) -> Array:
        """A model may be fine-tuned with a shorter context."""
        wanted = self.wanted[name]
        if name != "positions.embedding" or array.shape == wanted.shape:
            return array
        first_rows = jax.jit(lambda table: table[: wanted.shape[0]], out_shardings=wanted.sharding)
        return first_rows(array)  # type: ignore[no-any-return]


def copy_shards(array: Array) -> Array:
    """With nothing to compile, and no collective."""
    shards = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _first_layer(name: str) -> str:
    return name.replace("*", "0")
