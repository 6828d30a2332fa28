"""The kernels that work on every chunk at once. `passes.py` has the formulas."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.delta_rule import tiles
from ccvjax.pallas.delta_rule.gates import BETA, LOGARITHM, NEGATED, SINCE, UNTIL, Sizes
from ccvjax.pallas.delta_rule.tiles import (
    CHUNK,
    COLUMNS,
    ROWS,
    TILE,
    Ref,
    buffer,
    load,
    part,
    product,
    spread,
    transposed,
    vector,
)
from ccvjax.pallas.launch import gpu_kernel

# The inverse goes through ten products, so it takes three more bits than bfloat16 has.
_INVERSE_TYPE = jnp.float16


def pair_tables(q: Array, k: Array, gates: Array, sizes: Sizes, interpret: bool) -> list[Array]:
    """`T` and `P` of each chunk and head."""

    def body(q: Ref, k: Ref, gates: Ref, inverses: Ref, pairs: Ref, *scratch: Ref) -> None:
        queries, keys, factors, lower, inverse, out, arrived = scratch
        example, chunk, head = _place(sizes)
        own = example, head, chunk
        key_rows = example, part(chunk, CHUNK), part(lax.div(head, sizes.group), sizes.key)
        tiles.fetch(
            arrived, (q.at[key_rows], queries), (k.at[key_rows], keys), (gates.at[own], factors)
        )
        plgpu.barrier_wait(arrived)
        i, j = tiles.places()
        between = _between(factors)
        out[0] = jnp.where(i >= j, product((queries, transposed(keys))) * between, 0).astype(
            out.dtype
        )
        beta = spread(vector(factors.at[BETA], ROWS), ROWS)
        key_pairs = product((keys, transposed(keys))) * between * beta
        out[1] = _inverse(jnp.where(i > j, key_pairs, 0), lower, inverse).astype(out.dtype)
        tiles.send((out.at[0], pairs.at[own]), (out.at[1], inverses.at[own]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    table = jax.ShapeDtypeStruct((*gates.shape[:3], CHUNK, CHUNK), q.dtype)
    scratch = [
        *[buffer(CHUNK, sizes.key)] * 2,
        plgpu.SMEM(gates.shape[3:], gates.dtype),
        *[buffer(CHUNK, CHUNK, dtype=_INVERSE_TYPE)] * 2,
        buffer(2, CHUNK, CHUNK),
        plgpu.Barrier(num_arrivals=3),
    ]
    return _launch(body, "delta_pair_tables", sizes, [table] * 2, scratch, interpret)(q, k, gates)


def _between(factors: Ref) -> Array:
    """`Γ` on and below the diagonal, and 1 above it."""
    later = spread(vector(factors.at[LOGARITHM], ROWS), ROWS)
    earlier = spread(vector(factors.at[NEGATED], COLUMNS), COLUMNS)
    i, j = tiles.places()
    return jnp.exp2(jnp.where(i > j, later + earlier, 0))


def _inverse(lower: Array, lower_ref: Ref, inverse_ref: Ref) -> Array:
    """The inverse of `1 + lower`, through diagonal blocks of doubling size."""
    i, j = tiles.places()
    lower_ref[...] = lower.astype(lower_ref.dtype)
    inverse = jnp.where(i == j, 1, jnp.where(i ^ j == 1, -lower, 0))
    for level in range(1, CHUNK.bit_length() - 1):
        narrow = inverse.astype(inverse_ref.dtype)
        inverse_ref[...] = narrow
        plgpu.commit_smem()
        # The inverse so far is block diagonal, so the corners can be picked after the product.
        corners = jnp.where((i ^ j) >> level == 1, -product((narrow, lower_ref)), 0)
        inverse += product((corners, inverse_ref))
    return inverse


def token_gradients(
    q: Array,
    k: Array,
    gates: Array,
    by_value: list[Array],
    states: list[Array],
    sizes: Sizes,
    interpret: bool,
) -> list[Array]:
    """dq and dk for each value head, dv, and the gradients of the gates.

    `by_value` is v, `δ`, dy and `Z`. `states` is `S` before each chunk, and `dS` after it.
    """

    def body(q: Ref, k: Ref, gates: Ref, by_value: Ref, states: Ref, *rest: Ref) -> None:
        dq, dk, dv, dgates, *scratch = rest
        queries, keys, factors, (v, delta, dy, z), (state, dstate), (dpairs, dlower), arrived = (
            scratch
        )
        example, chunk, head = _place(sizes)
        own, tokens = (example, head, chunk), (example, part(chunk, CHUNK))
        key_rows = *tokens, part(lax.div(head, sizes.group), sizes.key)
        value_rows = *tokens, part(head, sizes.value)
        tiles.fetch(
            arrived,
            (gates.at[own], factors),
            (q.at[key_rows], queries),
            (k.at[key_rows], keys),
            *((x.at[value_rows], to) for x, to in zip(by_value, (v, delta, dy, z), strict=True)),
            *((x.at[own], to) for x, to in zip(states, (state, dstate), strict=True)),
        )
        plgpu.barrier_wait(arrived)

        def rows(which: int, width: int = CHUNK) -> Array:
            return spread(vector(factors.at[which], ROWS), ROWS, width)

        solved = load(z)
        # Stored at once, or the assembler would hold both tiles in registers to the end.
        dgates[(*own, 0)] = (solved * load(v)).sum(1)
        v[...] = (solved * rows(BETA, sizes.value)).astype(v.dtype)
        tiles.send((v, dv.at[value_rows]))

        i, j = tiles.places()
        between = _between(factors)
        dpairs[...] = jnp.where(i >= j, product((dy, transposed(delta))) * between, 0).astype(
            dpairs.dtype
        )
        recalled = jnp.where(i > j, product((z, transposed(delta))) * between, 0)
        dlower[...] = (-recalled * rows(BETA)).astype(dlower.dtype)
        recalled = recalled.astype(keys.dtype)
        plgpu.commit_smem()

        def key_columns(number: Array, sums: list[Array]) -> list[Array]:
            these = part(number, CHUNK)
            q, k, s, ds = (x.at[:, these] for x in (queries, keys, state, dstate))
            # A key both reads the state and writes its update.
            reading = product((recalled, k), start=product((z, s)) * rows(SINCE))
            carrying, key = product((delta, ds)), load(k)
            read = (reading * key).sum(1)
            carried = (carrying * key).sum(1) * vector(factors.at[UNTIL], ROWS)
            terms = (transposed(dpairs), q), (transposed(dlower), k)
            writing = product(*terms, start=carrying * rows(UNTIL))
            key_gradient = writing - reading * rows(BETA)
            written = (writing * key).sum(1)
            asking = product((dpairs, k), start=product((dy, s)) * rows(SINCE))
            asked = (asking * load(q)).sum(1)
            q[...], k[...] = asking.astype(q.dtype), key_gradient.astype(k.dtype)
            kept: Any = sum(
                load(s.at[top : top + CHUNK]) * load(ds.at[top : top + CHUNK])
                for top in range(0, sizes.value, CHUNK)
            )
            whole = carried + kept.sum(1) * factors[SINCE, CHUNK - 1]
            return [a + b for a, b in zip(sums, (read, asked - written, whole), strict=True)]

        zero = plgpu.layout_cast(jnp.zeros(CHUNK, jnp.float32), TILE.reduce(1))
        read, running, whole = lax.fori_loop(0, sizes.key // CHUNK, key_columns, [zero] * 3)
        by_head = *tokens, part(head, sizes.key)
        tiles.send((queries, dq.at[by_head]), (keys, dk.at[by_head]))
        # In the order that `gates.gradients` takes.
        dgates[(*own, 1)] = read
        dgates[(*own, 2)] = running - read * vector(factors.at[BETA], ROWS)
        dgates[(*own, 3)] = whole
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    by_head = jax.ShapeDtypeStruct((*q.shape[:2], sizes.heads * sizes.key), q.dtype)
    outputs = [
        by_head,
        by_head,
        jax.ShapeDtypeStruct(by_value[0].shape, q.dtype),
        jax.ShapeDtypeStruct((*gates.shape[:3], 4, CHUNK), gates.dtype),
    ]
    scratch = [
        *[buffer(CHUNK, sizes.key)] * 2,
        plgpu.SMEM(gates.shape[3:], gates.dtype),
        [buffer(CHUNK, sizes.value)] * 4,
        [buffer(sizes.value, sizes.key)] * 2,
        [buffer(CHUNK, CHUNK)] * 2,
        plgpu.Barrier(num_arrivals=9),
    ]
    kernel = _launch(body, "delta_token_gradients", sizes, outputs, scratch, interpret)
    return kernel(q, k, gates, by_value, states)


def _launch(body: Any, name: str, sizes: Sizes, outputs: Any, scratch: Any, interpret: bool) -> Any:
    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=outputs,
        scratch_types=scratch,
        grid=(sizes.batch * sizes.chunks * sizes.heads,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )


def _place(sizes: Sizes) -> tuple[Array, Array, Array]:
    """This block's example, chunk and head."""
    block = lax.axis_index("block")
    rest = lax.div(block, sizes.heads)
    return lax.div(rest, sizes.chunks), lax.rem(rest, sizes.chunks), lax.rem(block, sizes.heads)
