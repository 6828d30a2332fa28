"""ccv's graph utilities. What ccv does in place returns the updated array here."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.layers.base import Layer
from ccvjax.layers.operands import operands
from ccvjax.ops.arrays import as_array, checked_indices, is_float, narrow
from ccvjax.ops.vectorising import vectorised_copy

__all__ = ["Cast", "Contiguous", "Copy", "Debug", "Extract", "Identity", "Move", "Set"]


class Identity(Layer):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        return x


class Contiguous(Identity):
    """Returns its input. A JAX array is never a strided view, and XLA chooses its layout."""


class Copy(Layer):
    """The same values in a buffer of their own. Under `jit`, XLA copies only if it has to."""

    def forward(self, x: Array) -> Array:
        return jnp.copy(x)


class Extract(Layer):
    """Picks output `index` of a layer with several, as `symbol[index]` does in a graph."""

    index: int

    def check(self) -> None:
        self.require(self.index >= 0, "index", "at least 0")

    def forward(self, *inputs: Any) -> Array:
        arrays = operands(inputs)
        if self.index >= len(arrays):
            raise ValueError(f"index={self.index} needs at least {self.index + 1} inputs.")
        return arrays[self.index]


class Cast(Layer):
    """Converts `x` to `dtype`. Without a `dtype`, it takes that of its last input: `(x, like)`.

    Floats round to the nearest float, and towards zero into an integer. The gradient is cast back.
    """

    dtype: Any = None

    converts_inputs: ClassVar[bool] = False
    takes_any_dtype: ClassVar[bool] = True

    def forward(self, *inputs: Any) -> Array:
        x, *others = operands(inputs)
        if (self.dtype is None) != bool(others):
            raise ValueError(
                "It needs either a dtype or a second input to take one from, not both."
            )
        dtype = others[-1].dtype if others else self.dtype
        return narrow(x if x.dtype == dtype else vectorised_copy(x), dtype)


class Set(Layer):
    """An array like `x` that holds `value` throughout. No gradient reaches `x`."""

    value: float

    def forward(self, x: Array) -> Array:
        return jnp.full_like(x, self.value)


class Move(Layer):
    """`(source, destination)` → the destination with the source written over it, in its type.

    With an `offset`, one index for each axis, the source replaces only the block that starts
    there. That is ccv's move into a slice, as for a KV cache. The offset may instead be a third
    input, whose indices can be traced. One that puts the block out of range raises, or if traced
    writes NaN (the lowest value, for integers).

    Later layers must read the result: the destination itself does not change. Both inputs have
    their true gradients.
    """

    offset: Sequence[int] | None = None

    def check(self) -> None:
        valid = self.offset is None or min(self.offset, default=0) >= 0
        self.require(valid, "offset", "a list of integers of at least 0, or None")

    def forward(self, source: Array, destination: Array, offset: Any = None) -> Array:
        source = source.astype(destination.dtype)
        offset = self.offset if offset is None else offset
        if offset is None:
            if source.shape != destination.shape:
                raise ValueError("The inputs need equal shapes, or an offset to write a block at.")
            return source
        room = [full - size for size, full in zip(source.shape, destination.shape, strict=False)]
        fits = source.ndim == destination.ndim and min(room, default=0) >= 0
        if not fits or as_array(offset).shape != (destination.ndim,):
            raise ValueError(
                f"The source needs to fit inside the destination's {destination.ndim} axes, and "
                "the offset needs one index for each."
            )
        starts = []
        for axis, spare in enumerate(room):
            start, valid = checked_indices(offset[axis], spare + 1, f"axis {axis} offset")
            starts.append(start)
            source = jnp.where(valid, source, _poison(source))
        return lax.dynamic_update_slice(destination, source, starts)


def _poison(x: Array) -> Array:
    if x.dtype == bool:
        return jnp.asarray(False)
    return jnp.asarray(jnp.nan if is_float(x) else jnp.iinfo(x.dtype).min, x.dtype)


class Debug(Layer):
    """Calls `function(*inputs)` with the real values on every run, and returns the first input.

    The call is never optimised away, and the gradient passes through. It is not made while
    parameters are initialised. It is made once for each example under `vmap`, and again when a
    checkpoint recomputes the layer. `jax.effects_barrier()` waits for calls that are under way.
    """

    function: Callable[..., Any]

    def forward(self, *inputs: Any) -> Array:
        arrays = operands(inputs)
        if not self.is_initializing():
            jax.debug.callback(self.function, *arrays)
        return arrays[0]
