"""One suite for every backend of the segmented operations, against a NumPy loop over rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ccvjax as cx
from ccvjax import context, ops
from tests.support.checks import assert_close, assert_matches, assert_transforms, normal
from tests.support.kernels import GPU, REFERENCE, TPU, XLA, Backend, every_backend

NONE, MISSING = -1, -2
# Between two values that the products of `eighths` can take.
CLAMP = 1.0625
# What an accelerator gets for small products where no kernel serves.
BATCHED = Backend("xla", "cuda")
every_lowering = every_backend(REFERENCE, XLA, BATCHED, GPU, TPU)


def eighths(seed, *shape):
    """−1/8, 0 and 1/8, whose sums are exact even in bfloat16."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32) / 8


def operands(rows, inputs, features, experts):
    """x, kernels, a second set of kernels, route weights and a cotangent."""
    return (
        8 * eighths(0, rows, inputs),
        eighths(1, experts, inputs, features),
        eighths(2, experts, inputs, features),
        normal(3, rows),
        8 * eighths(4, rows, features),
    )


def matmul_by_rows(row_experts, x, kernels, g):
    y, to_x, to_kernels = np.zeros_like(g), np.zeros_like(x), np.zeros_like(kernels)
    for row, expert in enumerate(row_experts):
        if expert >= 0:
            y[row] = x[row] @ kernels[expert]
            to_x[row] = kernels[expert] @ g[row]
            to_kernels[expert] += np.outer(x[row], g[row])
        elif expert == MISSING:
            y[row] = np.nan
    return y, to_x, to_kernels


def swiglu_by_rows(row_experts, x, gate_kernels, up_kernels, weights, g):
    row_experts = np.asarray(row_experts)
    gate, up = (matmul_by_rows(row_experts, x, k, g)[0] for k in (gate_kernels, up_kernels))
    served = row_experts[:, None] >= 0
    weights, g = np.where(served, weights[:, None], 0), np.where(served, g, 0)
    low, clipped = np.minimum(gate, CLAMP), np.clip(up, -CLAMP, CLAMP)
    sigmoid = 1 / (1 + np.exp(-low))
    to_gate = g * weights * clipped * sigmoid * (1 + low * (1 - sigmoid)) * (gate < CLAMP)
    to_up = g * weights * low * sigmoid * (np.abs(up) < CLAMP)
    _, through_gate, to_gate_kernels = matmul_by_rows(row_experts, x, gate_kernels, to_gate)
    _, through_up, to_up_kernels = matmul_by_rows(row_experts, x, up_kernels, to_up)
    hidden = clipped * low * sigmoid
    to_weights = np.where(served, g * hidden, 0).sum(1)
    return weights * hidden, through_gate + through_up, to_gate_kernels, to_up_kernels, to_weights


@functools.cache
def compiled(backend, op):
    """The output and all gradients of an operation, with its counts and indices traced."""
    dtype = jnp.bfloat16 if backend == GPU else jnp.float32

    def apply(counts, indices, x, kernels, *gated):
        x, kernels = x.astype(dtype), kernels.astype(dtype)
        if op == "matmul":
            return backend.bind(ops.segmented_matmul)(x, kernels, counts, indices=indices)
        up_kernels, weights = gated
        options = {"indices": indices, "route_weights": weights, "clamp": CLAMP}
        swiglu = backend.bind(ops.segmented_swiglu)
        return swiglu(x, kernels, up_kernels.astype(dtype), counts, **options)

    @jax.jit
    def run(counts, indices, *arrays):
        y, pull_back = jax.vjp(functools.partial(apply, counts, indices), *arrays[:-1])
        return y, *pull_back(arrays[-1].astype(dtype))

    return lambda counts, indices, *arrays: run(np.int32(counts), np.int32(indices), *arrays)


def check(backend, op, counts, indices, row_experts, arrays):
    x, kernels, _, _, g = arrays
    if op == "matmul":
        expected = matmul_by_rows(row_experts, x, kernels, g)
        assert_close(compiled(backend, op)(counts, indices, x, kernels, g), expected, 0)
        return
    actual = compiled(backend, op)(counts, indices, *arrays)
    # bfloat16 rounds each term of a sum to 8 bits.
    tolerance = 2**-7 if backend == GPU else 1e-5
    for mine, expected in zip(actual, swiglu_by_rows(row_experts, *arrays), strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        assert_close(np.float32(mine) / scale, expected / scale, tolerance)


def spell_out(rows, *runs):
    """Each row's expert, from `(expert, length)` pairs."""
    experts = [expert for expert, length in runs for _ in range(length)]
    return np.array(experts + [NONE] * (rows - len(experts)))


@every_lowering
@pytest.mark.parametrize("op", ["matmul", "swiglu"])
def test_uneven_runs_over_several_tiles(backend, op):
    """Runs that repeat an expert, share a group of rows, are empty, and leave rows over."""
    counts, indices = [3, 2, 0, 9, 141, 70], [2, 0, 1, -1, 2, 3]
    row_experts = spell_out(227, (2, 3), (0, 2), (2, 141), (3, 70))
    x, kernels, up_kernels, weights, g = arrays = operands(
        227, 130, 250 if op == "swiglu" else 440, 4
    )
    for by_row in (x, weights, g):
        by_row[row_experts == NONE] = np.nan
    kernels[1] = up_kernels[1] = np.nan
    check(backend, op, counts, indices, row_experts, arrays)


ODD_RUNS = {
    "no rows at all": ([0, 0, 0], [0, 1, 2], []),
    "negative count": ([4, -3, 5], [0, 1, 2], [(MISSING, 21)]),
    "past the rows": ([4, 13, 5], [2, 1, 0], [(MISSING, 21)]),
    "sum overflows": ([3, 2**31 - 1, 2**31 - 1], [0, 1, 2], [(MISSING, 21)]),
    "missing experts": ([4, 6, 5], [3, 1, -2], [(MISSING, 4), (1, 6), (MISSING, 5)]),
}


@every_lowering
@pytest.mark.parametrize("case", ODD_RUNS)
def test_bad_traced_runs_give_nan_where_the_expert_is_unknown(backend, case):
    counts, indices, runs = ODD_RUNS[case]
    check(backend, "matmul", counts, indices, spell_out(21, *runs), operands(21, 5, 7, 3))


@every_lowering
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_stays_in_its_row_and_its_expert(backend):
    x, *_, g = arrays = operands(21, 5, 7, 3)
    x[4], g[9] = np.nan, np.inf
    check(backend, "matmul", [4, 6, 11], [0, 1, 2], np.repeat([0, 1, 2], [4, 6, 11]), arrays)


@every_lowering
def test_swiglu_marks_the_rows_of_a_missing_expert(backend):
    counts, indices, runs = ODD_RUNS["missing experts"]
    check(backend, "swiglu", counts, indices, spell_out(21, *runs), operands(21, 5, 7, 3))


@every_lowering
def test_an_expert_with_no_rows(backend):
    x, kernels = np.float32([[1], [2], [3]]), np.float32([10, 20, 30]).reshape(3, 1, 1)
    run = compiled(backend, "matmul")
    y, _, to_kernels = run([2, 0, 1], [0, 1, 2], x, kernels, np.ones((3, 1), np.float32))
    assert y.ravel().tolist() == [10, 20, 90]
    assert to_kernels.ravel().tolist() == [3, 0, 3]


@every_lowering
def test_vmap_over_x_with_a_single_row_for_all_routes(backend):
    x, kernels, up_kernels, weights, _ = operands(9, 5, 7, 3)
    swiglu = functools.partial(
        backend.bind(ops.segmented_swiglu), counts=[2, 3, 4], route_weights=weights, clamp=CLAMP
    )
    narrow = [jnp.asarray(a, jnp.bfloat16) for a in (x[:2, None], kernels, up_kernels)]
    y = jax.jit(jax.vmap(swiglu, (0, None, None)))(*narrow)
    assert y.dtype == jnp.bfloat16
    for row, actual in zip(x[:2], y, strict=True):
        arrays = np.tile(row, (9, 1)), kernels, up_kernels, weights, np.zeros((9, 7))
        assert_close(actual, swiglu_by_rows(np.repeat([0, 1, 2], [2, 3, 4]), *arrays)[0], 2**-8)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 260)), min_size=8, max_size=8))
def test_every_tile_size_of_a_large_product(runs):
    indices, counts = zip(*runs, strict=True)
    row_experts = spell_out(2080, *runs)
    check(XLA, "matmul", counts, indices, row_experts, operands(2080, 256, 256, 5))


def test_transformations():
    """Halves of the rows cannot share one set of counts, so one expert serves them all."""

    def block(backend, x, kernels, up_kernels):
        options = {"counts": [len(x)], "indices": [1], "backend": backend}
        hidden = ops.segmented_swiglu(x, kernels, up_kernels, **options)
        return ops.segmented_matmul(hidden, kernels, **options)

    def plain(x, kernels, up_kernels):
        return (jax.nn.silu(x @ kernels[1]) * (x @ up_kernels[1])) @ kernels[1]

    args = normal(0, 8, 3), normal(1, 2, 3, 3) / 2, normal(2, 2, 3, 3) / 2
    assert_transforms(functools.partial(block, "xla"), plain, args, (True, False, False))


@pytest.mark.parametrize("rows", [12, 9])
def test_runs_cross_from_one_device_to_the_next(rows):
    x, kernels, _, _, g = operands(rows, 5, 7, 3)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    with context.updated(mesh=mesh):
        actual = compiled(XLA, "matmul")([1, 6, 1], [2, 0, 1], x, kernels, g)
    assert_close(actual, matmul_by_rows(spell_out(rows, (2, 1), (0, 6), (1, 1)), x, kernels, g), 0)


def test_vmap_over_counts():
    x, kernels, _, _, g = operands(6, 2, 3, 2)
    counts = np.array([[1, 5], [4, 0]])
    y = jax.jit(jax.vmap(lambda c: ops.segmented_matmul(x, kernels, c)))(counts)
    for actual, row in zip(y, counts, strict=True):
        assert_close(actual, matmul_by_rows(spell_out(6, *enumerate(row)), x, kernels, g)[0], 0)


def test_biases_reach_only_their_own_rows():
    def segmented(x, kernels, biases):
        return ops.segmented_matmul(x, kernels, [2, 1, 1], indices=[1, 0, 1], biases=biases)

    def plain(x, kernels, biases):
        rows = [x[r] @ kernels[e] + biases[e] for r, e in enumerate([1, 1, 0, 1])]
        return jnp.stack([*rows, jnp.zeros(3)])

    assert_matches(segmented, plain, normal(0, 5, 2), normal(1, 3, 2, 3), normal(2, 3, 3))


def test_the_reference_has_forward_mode():
    matmul = functools.partial(REFERENCE.bind(ops.segmented_matmul), kernels=[[[2]], [[3]]])
    x = jnp.ones((2, 1))
    assert jax.jvp(lambda x: matmul(x, counts=[1, 1]), (x,), (x,))[1].tolist() == [[2], [3]]


def test_a_long_run_sums_its_kernel_gradient_in_float32():
    x, kernels = jnp.ones((2**17, 1), jnp.bfloat16), jnp.ones((1, 1, 1), jnp.bfloat16)
    runs = {"counts": np.full(1024, 128), "indices": np.zeros(1024, int)}
    gradient = jax.jit(jax.grad(lambda k, x: ops.segmented_matmul(x, k, **runs).sum()))
    assert gradient(kernels, x).item() == 2**17


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_empty_operands(shape):
    x, kernels, _, _, g = operands(*shape, 2)
    actual = compiled(XLA, "matmul")([0, len(x)], [0, 1], x, kernels, g)
    assert_close(actual, (np.zeros_like(g), np.zeros_like(x), np.zeros_like(kernels)), 0)


def test_host_arrays_of_any_type():
    x, kernels = np.arange(600.0).reshape(2, 300).T, [[[1], [0]], [[0], [1]]]
    y = ops.segmented_matmul(x, kernels, np.uint8([200, 100]), indices=np.uint64([1, 0]))
    assert y.ravel().tolist() == [*range(300, 500), *range(200, 300)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"counts": [3, -1]}, "Run 1 has the negative count -1"),
        ({"counts": [3, 2]}, "sum to 5, but there are only 4 rows"),
        ({"counts": [2**32 + 1, 0]}, "4294967297 does not fit"),
        ({"counts": [1.0, 2.0]}, "counts must be integers"),
        ({"counts": [[1, 2]]}, "one entry for each run"),
        ({"counts": [1, 1, 1]}, "3 counts for 2 experts"),
        ({"indices": [0]}, "2 counts and 1 indices"),
        ({"indices": [0, 2]}, "expert 2 is out of range for size 2"),
        ({"indices": [-2, 0]}, "expert -2 is out of range"),
        ({"x": np.ones((2, 2, 3))}, "Flatten any leading axes"),
        ({"kernels": np.ones((2, 5, 3))}, r"must be \[experts, 3, features\]"),
        ({"biases": np.ones(5)}, r"biases must be \[2, 5\]"),
        ({"backend": "pallas"}, "needs platform 'cuda'"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {"x": np.ones((4, 3)), "kernels": np.ones((2, 3, 5)), "counts": [1, 2]}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.segmented_matmul(**good | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up_kernels": np.ones((2, 3, 4))}, "the shape of gate_kernels"),
        ({"route_weights": np.ones(3)}, "one element for each row"),
        ({"clamp": -1.0}, "not negative"),
    ],
)
def test_bad_swiglu_input_is_named(changes, message):
    kernels = np.ones((2, 3, 5))
    good = {"x": np.ones((4, 3)), "gate_kernels": kernels, "up_kernels": kernels, "counts": [1, 2]}
    with pytest.raises(ValueError, match=message):
        ops.segmented_swiglu(**good | changes)


@pytest.mark.parametrize(("backend", "dtype"), [(GPU, jnp.float32), (TPU, jnp.float16)])
def test_a_kernel_names_the_types_that_it_needs(backend, dtype):
    x, kernels = jnp.ones((4, 3), dtype), jnp.ones((1, 3, 5), dtype)
    with pytest.raises(ValueError, match="it needs bfloat16 or float"):
        backend.bind(ops.segmented_matmul)(x, kernels, [4])


def test_64_bit_mode():
    x, kernels = np.full((2, 1), 1 + 2.0**-40), np.ones((1, 1, 1))
    with jax.enable_x64():
        assert jax.jit(ops.segmented_matmul)(x, kernels, np.int64([2])).tolist() == x.tolist()
        with pytest.raises(ValueError, match="32-bit indices"):
            TPU.bind(ops.segmented_matmul)(np.float32(x), np.float32(kernels), [2])


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_no_kernel_is_chosen_unasked(platform):
    x, kernels = jnp.ones((4, 3), jnp.bfloat16), jnp.ones((1, 3, 5), jnp.bfloat16)
    with cx.backend(None, platform), context.taking_notes() as notes:
        jax.eval_shape(lambda x: ops.segmented_matmul(x, kernels, [4]), x)
    assert [choice.backend for choice in notes.choices] == ["xla"]
