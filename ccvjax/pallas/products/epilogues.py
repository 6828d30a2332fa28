"""Products with an activation, with its gradient, and with the numerators of a softmax."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.pallas.products.hopper import TILE, Ref, Tile, column_sums, covered, product

# The coefficients of the activation `x · (1 + tanh(a·x + b·x³ + …)) / 2`.
Series = tuple[float, ...]

# How far a row's largest logit may lie from the one that its exponentials are relative to.
_REACH = 40


@functools.partial(jax.jit, static_argnames=("series", "interpret"))
def activated(
    series: Series, x: Array, kernel: Array, bias: Array, *, interpret: bool
) -> tuple[Array, Array]:
    """`x @ kernel + bias`, and its activation."""

    def epilogue(tile: Tile, bias: Ref, hidden: Ref, active: Ref) -> None:
        for chunk in itertools.chain(*tile.chunks):
            value = chunk.value + chunk.by_column(bias)
            tile.store(chunk, (hidden, value), (active, value_and_slope(series, value)[0]))

    result = jax.ShapeDtypeStruct((len(x), len(bias)), x.dtype)
    bias = _padded(bias, covered(*result.shape)[1])
    options = {"outputs": [result, result], "stores": 2, "interpret": interpret}
    return product("activated", x, kernel, epilogue, bias, **options)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames=("series", "interpret"))
def through_activation(
    series: Series, g: Array, kernel: Array, hidden: Array, *, interpret: bool
) -> tuple[Array, Array, Array]:
    """The gradient of `hidden` in `activation(hidden) @ kernel`, that activation, and the
    gradient's sum over rows."""

    def epilogue(tile: Tile, to_hidden: Ref, active: Ref, sums: Ref) -> None:
        for column in zip(*tile.chunks, strict=True):
            totals = []
            for chunk in column:
                y, slope = value_and_slope(series, chunk.beside[...].astype(jnp.float32))
                stored = tile.store(chunk, (to_hidden, chunk.value * slope), in_place=(active, y))
                totals.append(column_sums(stored))
            sums[tile.down, chunk.columns] = functools.reduce(jnp.add, totals)

    rows, columns = covered(*hidden.shape)
    result = jax.ShapeDtypeStruct(hidden.shape, hidden.dtype)
    to_hidden, active, sums = product(
        "through_activation",
        g,
        kernel,
        epilogue,
        outputs=[result, result, jax.ShapeDtypeStruct((rows // TILE, columns), jnp.float32)],
        transposed=True,
        beside=hidden,
        interpret=interpret,
    )
    return to_hidden, active, sums.sum(0)[: len(kernel)]


@functools.partial(jax.jit, static_argnames="interpret")
def exponentials(
    x: Float[Array, "rows features"],
    table: Float[Array, "classes features"],
    bias: Float[Array, " real_classes"],
    guess: Float[Array, " rows"],
    *,
    interpret: bool,
) -> tuple[Float[Array, "rows classes"], Float[Array, " rows"], Float[Array, " rows"]]:
    """`exp(x @ table.T + bias − shift)`, the sum of each row, and each row's shift.

    bfloat16 has the range for any shift near the largest logit, so `guess` serves and the logits
    are never stored. If it proves too far off for some row, a second launch takes their maxima.
    Classes past the end of `bias` are padding, and give 0.
    """
    rows, columns = covered(len(x), len(table))

    def epilogue(tile: Tile, bias: Ref, shift: Ref, exps: Ref, sums: Ref, peaks: Ref) -> None:
        for row in tile.chunks:
            totals, maxima = [], []
            for chunk in row:
                z = chunk.value + chunk.by_column(bias)
                powers = jnp.exp2((z - chunk.by_row(shift)) * math.log2(math.e))
                tile.store(chunk, (exps, powers))
                totals.append(powers.sum(1))
                maxima.append(z.max(1))
            sums[tile.across, chunk.rows] = functools.reduce(jnp.add, totals)
            peaks[tile.across, chunk.rows] = functools.reduce(jnp.maximum, maxima)

    @jax.custom_batching.sequential_vmap
    def run(x: Array, table: Array, bias: Array, guess: Array) -> tuple[Array, Array, Array]:
        # Keeps XLA from fusing a slice into the launch that writes in place.
        x = lax.optimization_barrier(x)
        launch = functools.partial(
            product, "exponentials", x, table, epilogue, bias, transposed=True, interpret=interpret
        )
        by_tile = jax.ShapeDtypeStruct((columns // TILE, rows), jnp.float32)
        exps = jax.ShapeDtypeStruct((len(x), len(table)), x.dtype)
        results = launch(_padded(guess, rows), outputs=[exps, by_tile, by_tile])
        peaks = results[2].max(0)[: len(x)]
        missed = ~(abs(peaks - guess) < _REACH).all()
        shift, refs = jnp.where(missed, peaks, guess), [jax.new_ref(part) for part in results]
        launch(_padded(shift, rows), *refs, outputs=[], wanted=missed)
        return jax.freeze(refs[0]), jax.freeze(refs[1]).sum(0)[: len(x)], shift

    return run(x, table, _padded(bias, columns, -jnp.inf), guess)


def value_and_slope(series: Series, x: Array) -> tuple[Array, Array]:
    """One `tanh`, which is a single instruction, serves both."""

    def of_square(terms: Sequence[Any]) -> Array:
        return functools.reduce(lambda total, term: total * square + term, reversed(terms))

    square = x * x
    gate = 0.5 + 0.5 * jnp.tanh(x * of_square(series))
    y, steepness = x * gate, of_square([(4 * n + 2) * a for n, a in enumerate(series)])
    return y, gate + (y - y * gate) * steepness


def _padded(vector: Array, length: int, fill: float = 0) -> Array:
    return jnp.pad(vector.astype(jnp.float32), (0, length - len(vector)), constant_values=fill)
