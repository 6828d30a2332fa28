"""The checked entry of the LSTM: layers, directions, lengths and dropout."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax.ops.arrays import as_float, checked_indices, describe
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu
from ccvjax.ops.recurrence.in_place import in_place
from ccvjax.ops.recurrence.reference import by_step

__all__ = ["LSTMState", "LSTMWeights", "lstm"]


class LSTMWeights(NamedTuple):
    """The weights of one direction of one layer. The gates are in the order i, f, g, o."""

    input_kernel: Float[Array, "inputs 4*hidden"]
    hidden_kernel: Float[Array, "outputs 4*hidden"]
    input_bias: Float[Array, " 4*hidden"] | None = None
    hidden_bias: Float[Array, " 4*hidden"] | None = None
    projection: Float[Array, "hidden outputs"] | None = None


class LSTMState(NamedTuple):
    """One row for each direction of each layer, as in PyTorch, also when the batch comes first."""

    h: Float[Array, "cells batch outputs"]
    c: Float[Array, "cells batch hidden"]


def lstm(
    x: Float[Array, "batch time inputs"],
    weights: Sequence[LSTMWeights],
    state: tuple[Array, Array] | None = None,
    *,
    lengths: Int[Array, " batch"] | None = None,
    bidirectional: bool = False,
    dropout: float = 0.0,
    key: Array | None = None,
    backend: str | None = None,
) -> tuple[Float[Array, "batch time directions*outputs"], LSTMState]:
    """A stack of LSTM layers: returns the last layer's sequence and the final state.

        i, f, g, o = x @ input_kernel + input_bias + h @ hidden_kernel + hidden_bias
        c ← σ(f)·c + σ(i)·tanh(g);  h ← σ(o)·tanh(c), times `projection` if there is one

    `weights` and the rows of `state` are in the order layer 0, layer 0 reversed if
    `bidirectional`, layer 1, and so on. `state` is `(h, c)` and starts at zero if it is left out.
    `dropout` acts between layers, with the random `key`.

    Past its entry in `lengths` a sequence is padding, which is never read and gives zeros: the
    reverse direction starts at the last real step. A length outside `[0, time]` is an error, or
    makes that sequence NaN if it is traced.

    Products take their operands in the type of `x`, which the results have too. Gates and `c` are
    computed in at least float32.
    """
    x = as_float(x)
    directions = 2 if bidirectional else 1
    weights = _checked_weights(x, weights, directions)
    h, c = _checked_state(x, weights, state)
    if not 0 <= dropout < 1 or (dropout and key is None):
        raise ValueError(
            f"lstm needs a dropout in [0, 1), and a key if it is above 0, got dropout={dropout!r} "
            f"with {'no' if key is None else 'a'} key."
        )
    real = None
    if lengths is not None:
        lengths, valid = checked_indices(lengths, x.shape[1] + 1, "length")
        if lengths.shape != x.shape[:1]:
            raise ValueError(
                f"lstm needs one length for each of {len(x)} sequences, got {describe(lengths)}."
            )
        real = jnp.arange(x.shape[1]) < lengths[:, None]
        x = jnp.where(real[..., None], x, 0)

    finals = []
    for first in range(0, len(weights), directions):
        if first and dropout and key is not None:
            kept = jax.random.bernoulli(jax.random.fold_in(key, first), 1 - dropout, x.shape)
            x = x * kept / (1 - dropout)
        results = [
            _direction(x, real, h[cell], c[cell], weights[cell], cell > first, backend)
            for cell in range(first, first + directions)
        ]
        x = jnp.concatenate([y for y, *_ in results], axis=-1)
        finals += [final for _, *final in results]

    h, c = (jnp.stack(rows).astype(x.dtype) for rows in zip(*finals, strict=True))
    if real is not None:
        mark = jnp.where(valid, 1, jnp.nan).astype(x.dtype)[:, None]
        x, h, c = jnp.where(real[..., None], x, 0) * mark[:, None], h * mark, c * mark
    return x, LSTMState(h, c)


def _direction(
    x: Array,
    real: Array | None,
    h: Array,
    c: Array,
    weights: LSTMWeights,
    reverse: bool,
    backend: str | None,
) -> tuple[Array, Array, Array]:
    biases = [b.astype(c.dtype) for b in (weights.input_bias, weights.hidden_bias) if b is not None]
    bias = sum(biases, jnp.zeros(weights.input_kernel.shape[1], c.dtype))
    empty = None if x.size else "the input is empty"
    lowerings = [
        Lowering("xla", "gates in place", in_place(reverse), cannot=empty, slower=unless_cpu()),
        Lowering("reference", "one step at a time", functools.partial(by_step, reverse=reverse)),
    ]
    args = (x, real, h, c, weights.input_kernel, weights.hidden_kernel, bias, weights.projection)
    return dispatch("lstm", lowerings, args, backend=backend, batched=(True,) * 4 + (False,) * 4)


def _checked_weights(x: Array, weights: Any, directions: int) -> list[LSTMWeights]:
    if x.ndim != 3:
        raise ValueError(f"lstm needs x as [batch, time, inputs], got {describe(x)}.")
    if not (weights and all(isinstance(cell, LSTMWeights) for cell in weights)):
        raise TypeError("lstm needs a list with an LSTMWeights for each direction of each layer.")
    if len(weights) % directions:
        raise ValueError(f"A bidirectional lstm needs two LSTMWeights a layer, got {len(weights)}.")
    weights = [cell._make(w if w is None else as_float(w) for w in cell) for cell in weights]
    if weights[0].hidden_kernel.ndim != 2:
        raise ValueError(f"lstm needs kernels of rank 2, got {describe(weights[0].hidden_kernel)}.")
    outputs, hidden = len(weights[0].hidden_kernel), weights[0].hidden_kernel.shape[1] // 4
    for index, cell in enumerate(weights):
        inputs = x.shape[2] if index < directions else directions * outputs
        gates = 4 * hidden
        shapes = (inputs, gates), (outputs, gates), (gates,), (gates,), (hidden, outputs)
        for name, array, shape in zip(cell._fields, cell, shapes, strict=True):
            missing = array is None and name == "projection" and hidden != outputs
            if missing or (array is not None and array.shape != shape):
                raise ValueError(
                    f"lstm on x {describe(x)} needs weights[{index}].{name} of shape "
                    f"{list(shape)}, got {describe(array) or None}."
                )
    return weights


def _checked_state(x: Array, weights: list[LSTMWeights], state: Any) -> list[Array]:
    outputs, gates = weights[0].hidden_kernel.shape
    shapes = [(len(weights), len(x), size) for size in (outputs, gates // 4)]
    wide = jnp.promote_types(x.dtype, jnp.float32)
    if state is None:
        return [jnp.zeros(shape, wide) for shape in shapes]
    parts = [as_float(part) for part in (state if isinstance(state, tuple | list) else [state])]
    if [part.shape for part in parts] != shapes:
        raise ValueError(
            f"lstm needs a state (h, c) of shapes {list(shapes[0])} and {list(shapes[1])}, "
            f"got {describe(parts)}."
        )
    return [part.astype(wide) for part in parts]
