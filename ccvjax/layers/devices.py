"""Layers that move data between devices."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.layers.base import Layer
from ccvjax.layers.operands import operands
from ccvjax.layers.shapes import divisible_axis

__all__ = ["AllToAll", "Send"]


class Send(Layer):
    """The same values on device `device_id` of `jax.local_devices()`. The gradient travels back.

    That holds for `model.apply` outside `jit`. A compiled program has its devices fixed, and XLA
    places the values within it, so there the layer returns its input.

    To send within a compiled program, use `shard_map` or `pmap` and give their `axis_name`.
    `device_id` is then a position on that axis, which receives the input of position `source`
    while the others get zeros. Or it lists a destination for every position: `[1, 2, 3, 0]` is a
    ring.
    """

    device_id: int | Sequence[int]
    axis_name: Hashable | None = None
    source: int = 0

    def check(self) -> None:
        ids = self.device_id
        if isinstance(ids, Sequence):
            self.require(self.axis_name is not None, "device_id", "an integer without an axis_name")
            valid = ids and sorted(ids) == list(range(len(ids)))
            self.require(valid, "device_id", "a list that names each position once")
        else:
            self.require(ids >= 0, "device_id", "at least 0")
        self.require(self.source >= 0, "source", "at least 0")

    def forward(self, x: Array) -> Array:
        ids = self.device_id
        if self.axis_name is None and not isinstance(ids, Sequence):
            devices = jax.local_devices()
            if ids >= len(devices):
                raise ValueError(f"device_id needs to be below {len(devices)}, got {ids}.")
            return jax.device_put(x, devices[ids])
        size = _axis_size(self)
        if size is None:
            return x
        routes = list(enumerate(ids)) if isinstance(ids, Sequence) else [(self.source, ids)]
        if max(map(max, routes)) >= size or (isinstance(ids, Sequence) and len(ids) != size):
            raise ValueError(
                f"The routes {routes} need to match the {size} positions of {self.axis_name!r}."
            )
        return lax.ppermute(x, self.axis_name, routes)


class AllToAll(Layer):
    """Exchanges pieces among `count` devices: output j joins piece j of every input.

    Each input is cut into `count` equal pieces along `axis`. They are joined along `concat_axis`,
    which by default is the same axis, as in ccv. The layer is then its own inverse.

    Called on `count` arrays of one shape and type, it returns as many, and outside `jit` each is
    on the device of its input. With the `axis_name` of a `shard_map` or `pmap`, every device gives
    one array and gets one, through a single collective.
    """

    count: int
    axis: int
    concat_axis: int | None = None
    axis_name: Hashable | None = None

    def check(self) -> None:
        self.require_positive("count")

    def forward(self, *inputs: Any) -> Array | tuple[Array, ...]:
        arrays = operands(inputs, self.count if self.axis_name is None else 1)
        if len({(x.shape, x.dtype) for x in arrays}) > 1:
            raise ValueError("The inputs need one shape and one type.")
        x = arrays[0]
        cut = divisible_axis(x, self.axis, self.count)
        join = cut if self.concat_axis is None else divisible_axis(x, self.concat_axis, 1)
        if self.axis_name is None:
            pieces = zip(*(jnp.split(x, self.count, cut) for x in arrays), strict=True)
            return tuple(
                jnp.concatenate(jax.device_put(received, _device_of(x)), join)
                for received, x in zip(pieces, arrays, strict=True)
            )
        size = _axis_size(self)
        if size is None:
            return jnp.concatenate(jnp.split(x, self.count, cut), join)
        if size != self.count:
            raise ValueError(f"count needs to be {size}, the size of {self.axis_name!r}.")
        return lax.all_to_all(x, self.axis_name, cut, join, tiled=True)


def _axis_size(layer: Send | AllToAll) -> int | None:
    """The size of the layer's mapped axis. None for an `init` outside it, which needs no data."""
    try:
        return lax.axis_size(layer.axis_name)
    except NameError:
        if layer.is_initializing():
            return None
        raise ValueError(
            f"It needs to run inside a shard_map or pmap with the axis {layer.axis_name!r}."
        ) from None


def _device_of(x: Array) -> Any:
    """The one device that holds `x`, where that can be known."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    devices = value.devices() if isinstance(value, jax.Array) else ()
    return next(iter(devices)) if len(devices) == 1 else None
