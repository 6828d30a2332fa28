"""The TPU kernels. Rows must be a multiple of `ROW_MULTIPLE`, the other sizes of `WIDTH_MULTIPLE`.

Row blocks lie on a fixed lattice, and a block in which runs meet is visited once for each of them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from ccvjax.pallas.launch import tpu_kernel
from ccvjax.pallas.requirements import VMEM_BUDGET, vmem_bytes
from ccvjax.tiling import gating
from ccvjax.tiling.runs import Runs, blank_value, owners, row_tiles, tiles_by_expert

Ref = Any

ROW_MULTIPLE, WIDTH_MULTIPLE = 16, 128


def multiply(
    terms: Sequence[tuple[Array, Sequence[Array]]],
    runs: Runs,
    *,
    transposed: bool = False,
    weights: Float[Array, "rows 1"] | None = None,
    clamp: float | None = None,
    outputs: int = 1,
    interpret: bool,
) -> list[Float[Array, "rows features"]]:
    """The grid is column blocks, row tiles, then blocks of the summed axis."""
    x, kernels = terms[0]
    (rows, depth), features = x.shape, kernels[0].shape[1 if transposed else 2]
    height = _block_height(rows, runs)
    tiles = row_tiles(runs, rows, height, height)

    def vmem(inner: int, width: int) -> int:
        shapes = [(height, inner), *[(inner, width)] * len(kernels)] * len(terms)
        blocks = [(shape, x.dtype) for shape in shapes + [(height, width)] * outputs]
        # Each sum, the product that is added to it, and the activation.
        sums = [((height, width), jnp.float32)] * (2 * len(kernels) + 1)
        return vmem_bytes([*blocks, ((height, 1), jnp.float32)], sums)

    def traffic(inner: int, width: int) -> int:
        # An uncut kernel stays in VMEM from one tile of its run to the next.
        fetches = len(runs.end) if inner == depth else len(tiles.end)
        return len(tiles.end) * height * (features // width) + fetches * features * len(kernels)

    inner, width = _best_blocks(depth, features, vmem, traffic)

    def body(begin: Ref, end: Ref, expert: Ref, terms: Ref, weights: Ref, *refs: Ref) -> None:
        ys, sums = refs[:outputs], refs[outputs:]
        tile, step = pl.program_id(1), pl.program_id(2)

        @pl.when(step == 0)
        def _() -> None:
            for total in sums:
                total[...] = jnp.full_like(total, 0 if transposed else blank_value(expert[tile]))

        @pl.when(expert[tile] >= 0)
        def _() -> None:
            for x, kernels in terms:
                for total, kernel in zip(sums, kernels, strict=True):
                    total[...] += _contract(x[...], 1, kernel[...], int(transposed))

        @pl.when(step == depth // inner - 1)
        def _() -> None:
            products = [total[...] for total in sums]
            results = gating.finish(products, None if weights is None else weights[...], clamp)
            for y, result in zip(ys, results[:outputs], strict=True):
                y[...] = _select_own(begin[tile], end[tile], result, y[...]).astype(y.dtype)

    def by_rows(columns: int, column: Callable[[Array, Array], Any]) -> pl.BlockSpec:
        return pl.BlockSpec(
            (height, columns), lambda j, t, k, begin, *_: (lax.div(begin[t], height), column(j, k))
        )

    def kernel_block(j: Array, t: Array, k: Array, _: Ref, __: Ref, expert: Ref) -> tuple[Any, ...]:
        # Tiles with no expert all name one block, which is then fetched once.
        k = jnp.where(expert[t] < 0, 0, k)
        return jnp.maximum(expert[t], 0), *((j, k) if transposed else (k, j))

    block = (None, width, inner) if transposed else (None, inner, width)
    term = by_rows(inner, lambda j, k: k), (pl.BlockSpec(block, kernel_block),) * len(kernels)
    return tpu_kernel(
        body,
        interpret=interpret,
        name="segmented_multiply",
        out_shape=[_typed_like(x, rows, features)] * outputs,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(features // width, tiles.used, depth // inner),
            in_specs=[
                (term,) * len(terms),
                None if weights is None else by_rows(1, lambda j, k: 0),
            ],
            out_specs=[by_rows(width, lambda j, k: j)] * outputs,
            scratch_shapes=[pltpu.VMEM((height, width), jnp.float32)] * len(kernels),
        ),
        compiler_params=_parallel_axes(1, interpret),
    )(*tiles[:3], tuple((x, tuple(kernels)) for x, kernels in terms), weights)


def kernel_gradients(
    x: Array, gs: Sequence[Array], runs: Runs, experts: int, *, interpret: bool
) -> list[Float[Array, "experts inputs features"]]:
    return [_kernel_gradient(x, g, runs, experts, interpret=interpret) for g in gs]


def _kernel_gradient(
    x: Float[Array, "rows inputs"],
    g: Float[Array, "rows features"],
    runs: Runs,
    experts: int,
    *,
    interpret: bool,
) -> Float[Array, "experts inputs features"]:
    """The grid is the blocks of a kernel, then the row tiles in order of expert."""
    (rows, inputs), features = x.shape, g.shape[1]
    height = _block_height(rows, runs)
    tiles, bounds = tiles_by_expert(runs, rows, experts, height, height)
    # An expert with no rows gets one empty visit, which stores its zeros.
    counts = jnp.diff(bounds)
    last_visits = jnp.cumsum(jnp.maximum(counts, 1))
    expert = owners(last_visits, len(tiles.end) + experts)
    tile = jnp.arange(len(expert)) + (bounds[1:] - last_visits)[expert]
    begin, end = (jnp.where(counts[expert] > 0, edge[tile], 0) for edge in tiles[:2])

    def vmem(down: int, across: int) -> int:
        operands = [((height, down), x.dtype), ((height, across), x.dtype)]
        # The masked operands, the sum, and the product that is added to it.
        values = [(height, down + across), (down, across), (down, across)]
        return vmem_bytes(
            [*operands, ((down, across), x.dtype)], [(v, jnp.float32) for v in values]
        )

    def traffic(down: int, across: int) -> int:
        return inputs * (features // across) + features * (inputs // down)

    down, across = _best_blocks(inputs, features, vmem, traffic)

    def body(begin: Ref, end: Ref, expert: Ref, x: Ref, g: Ref, gradient: Ref, total: Ref) -> None:
        visit, last = pl.program_id(2), pl.num_programs(2) - 1

        @pl.when((visit == 0) | (expert[jnp.maximum(visit - 1, 0)] != expert[visit]))
        def _() -> None:
            total[...] = jnp.zeros_like(total)

        @pl.when(end[visit] > begin[visit])
        def _() -> None:
            # Both operands, since zero times a NaN in another run's row would be NaN.
            left, right = (
                _select_own(begin[visit], end[visit], ref[...], 0).astype(ref.dtype)
                for ref in (x, g)
            )
            total[...] += _contract(left, 0, right, 0)

        @pl.when((visit == last) | (expert[jnp.minimum(visit + 1, last)] != expert[visit]))
        def _() -> None:
            gradient[...] = total[...].astype(gradient.dtype)

    return tpu_kernel(
        body,
        interpret=interpret,
        name="segmented_kernel_gradient",
        out_shape=_typed_like(x, experts, inputs, features),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(inputs // down, features // across, last_visits[-1]),
            in_specs=[
                pl.BlockSpec((height, down), lambda i, j, v, b, *_: (lax.div(b[v], height), i)),
                pl.BlockSpec((height, across), lambda i, j, v, b, *_: (lax.div(b[v], height), j)),
            ],
            out_specs=pl.BlockSpec((None, down, across), lambda i, j, v, _, __, e: (e[v], i, j)),
            scratch_shapes=[pltpu.VMEM((down, across), jnp.float32)],
        ),
        compiler_params=_parallel_axes(2, interpret),
    )(begin, end, expert, x, g)


def _typed_like(x: Array, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def _parallel_axes(count: int, interpret: bool) -> pltpu.CompilerParams:
    """Lets two cores share the leading axes of a grid. The interpreter cannot under `vmap`."""
    semantics = (pltpu.PARALLEL,) * count + (pltpu.ARBITRARY,) * (3 - count)
    return pltpu.CompilerParams(dimension_semantics=None if interpret else semantics)


def _block_height(rows: int, runs: Runs) -> int:
    """Each run costs about one extra tile, so only long runs get tall ones."""
    mean_run = rows // len(runs.end)
    return min(rows, 512 if mean_run >= 2048 else 256 if mean_run >= 256 else 128)


def _best_blocks(
    first: int, second: int, vmem: Callable[[int, int], int], traffic: Callable[[int, int], int]
) -> tuple[int, int]:
    """The divisors of two sizes that read the least from memory and fit the VMEM budget."""

    def divisors(size: int) -> list[int]:
        return [block for block in range(size, 0, -WIDTH_MULTIPLE) if size % block == 0]

    pairs = itertools.product(divisors(first), divisors(second))
    return min((p for p in pairs if vmem(*p) <= VMEM_BUDGET), key=lambda p: traffic(*p))


def _select_own(begin: Array, end: Array, block: Array, others: Any) -> Array:
    """The rows `begin` to `end` of `block` among `others`, as 32-bit values like the mask."""
    rows = lax.broadcasted_iota(jnp.int32, block.shape, 0) + (begin - lax.rem(begin, len(block)))
    return jnp.where((rows >= begin) & (rows < end), block.astype(jnp.float32), others)


def _contract(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(left, right, axes, preferred_element_type=jnp.float32)
