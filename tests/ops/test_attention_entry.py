"""What attention accepts, what it refuses, and which lowering it chooses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec

import ccvjax as cx
from ccvjax import context, ops
from ccvjax.ops.attend import cudnn
from tests.support.attention import by_hand, operands
from tests.support.checks import assert_close, assert_transforms, normal
from tests.support.kernels import ON_GPU

Q, K, V = operands(batch=2, queries=3, keys=5, heads=4, kv_heads=2, depth=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[0]}, r"\[batch, length, heads, depth\]"),
        ({"v": V[:, :4]}, "k and v of one batch, length and head count"),
        ({"q": Q[..., :1]}, "one batch size and depth"),
        ({"q": Q[:, :, :3]}, "multiple of the key heads"),
        ({"scale": [1, 2]}, "scale to be one number"),
        ({"sinks": [0, 0]}, "each of the 4 query heads"),
        ({"mask": np.zeros(5)}, "additive mask as bias="),
        ({"bias": np.ones(5, bool)}, "booleans as mask="),
        ({"mask": np.ones((2, 5), bool)}, r"\[2, 4, 3, 5\], got bool\[2, 5\]"),
        ({"window": 2}, "window only together with causal"),
        ({"q_offset": 2}, "q_offset only together with causal"),
        ({"causal": True, "window": 0}, "positive Python integer"),
        ({"causal": True, "q_offset": 1.5}, "q_offset to be integers"),
        ({"causal": True, "q_offset": [1, 2, 3]}, r"of shape \[2\] or \[2, 3\]"),
        ({"causal": True, "q_offset": np.int64(2**32)}, "does not fit int32"),
        ({"segment_ids": np.zeros((2, 3), int)}, "segment_ids as a pair"),
        ({"segment_ids": (np.zeros((2, 3), int),) * 2}, r"shape \[2, 5\] for the keys"),
        ({"backend": "pallas", "bias": 0.0}, "cannot run with backend='pallas'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.attention(**{"q": Q, "k": K, "v": V, **changes})


def test_lists_and_numpy_types_just_work():
    q = np.asfortranarray(normal(0, 2, 3, 1, 2), np.float64)
    v = np.arange(6, dtype=np.uint8).reshape(2, 3, 1, 1)
    ids, mask = [[0, 0, 1], [4, 4, 4]], [1, 0, 1]
    out = ops.attention(q, q.tolist(), v, segment_ids=ids, mask=mask)
    assert out.dtype == jnp.float32
    assert_close(out, by_hand(q, q, v, v, segment_ids=np.array(ids), mask=np.bool_(mask))[0])


def test_a_scale_may_be_learned_or_negative():
    def total(scale):
        return ops.attention(Q, K, V, scale=scale).sum()

    def by_numpy(scale):
        return by_hand(Q, K, V, Q, scale=scale)[0].sum()

    slope = (by_numpy(-0.499) - by_numpy(-0.501)) / 0.002
    assert_close(jax.jit(jax.value_and_grad(total))(-0.5), (by_numpy(-0.5), slope))


@pytest.mark.parametrize("backend", [None, "xla"])
def test_empty_axes(backend):
    attention = jax.jit(functools.partial(ops.attention, causal=True, backend=backend))
    assert_close(attention(Q, K[:, :0], V[:, :0]), np.zeros(Q.shape))
    assert attention(Q[:, :0], K, V).shape == (2, 0, 4, 2)
    assert attention(Q[:0], K[:0], V[:0]).shape == (0, 3, 4, 2)


def choice(length, depth=64, dtype=jnp.float32, queries=None):
    x = Spec((1, length, 4, depth), dtype)
    with context.taking_notes() as notes:
        jax.eval_shape(lambda x: ops.attention(x[:, :queries], x, x), x)
    return notes.choices[0]


def test_the_choice_goes_by_size_and_says_why():
    assert choice(16).backend == "reference"
    assert choice(1000).lowering == "tiles"
    assert choice(1000, queries=1).lowering == "cache in place"
    with cx.backend("pallas", "cuda"):
        wide = choice(1000, 256, jnp.bfloat16)
    assert wide.lowering == "tiles"
    assert "head sizes up to 128, got 256" in dict(wide.passed_over)["Hopper kernels"]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("length", "dtype", "expected"),
    [
        (16, jnp.bfloat16, "reference"),
        (1024, jnp.bfloat16, "Hopper kernels"),
        (8192, jnp.bfloat16, "cuDNN"),
        (8191, jnp.bfloat16, "Hopper kernels"),
        (1024, jnp.float32, "tiles"),
    ],
)
def test_the_choice_on_a_hopper_gpu(monkeypatch, length, dtype, expected):
    monkeypatch.setattr(cudnn, "_has_device", lambda: True)
    monkeypatch.setattr(cudnn, "attend", lambda q, *_, scale: q)
    with cx.backend(None, "cuda"):
        assert choice(length, dtype=dtype).lowering == expected
        with context.updated(portable=True):
            assert choice(length, dtype=dtype).backend in ("xla", "reference")


def test_the_program_keeps_its_size_and_memory_is_linear():
    def compiled(batch, length):
        def loss(q, ids):
            return jnp.square(ops.attention(q, q, q, causal=True, segment_ids=ids)).sum()

        shapes = Spec((batch, length, 8, 16), jnp.float32), Spec((batch, length), jnp.int32)
        return jax.jit(jax.grad(loss)).lower(*shapes)

    short, long = compiled(2, 2048), compiled(3, 65536)
    assert long.as_text().count("\n") < 1.05 * short.as_text().count("\n")
    assert long.compile().memory_analysis().temp_size_in_bytes < 8 * (3 * 65536 * 8 * 16 * 4)


@pytest.fixture
def with_cudnn(monkeypatch):
    """cuDNN on a GPU. Elsewhere JAX's own attention stands in, which takes the same options."""
    if not ON_GPU:
        real = jax.nn.dot_product_attention

        def stand_in(*args, implementation, **options):
            assert implementation == "cudnn"
            return real(*(x.astype(jnp.float32) for x in args), **options).astype(args[0].dtype)

        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
        monkeypatch.setattr(cudnn, "_has_device", lambda: True)

    def attention(*args, backend="cudnn", **options):
        with cx.backend(None, "cuda"):
            args = (x.astype(jnp.float16) for x in args)
            return ops.attention(*args, backend=backend, **options).astype(jnp.float32)

    return attention


def test_cudnn_is_given_the_same_meaning(with_cudnn):
    args = operands(batch=2, queries=16, heads=4, kv_heads=2, depth=8)
    fused = functools.partial(with_cudnn, causal=True, window=3, scale=0.3)
    plain = functools.partial(fused, backend="reference")
    assert_transforms(fused, plain, args, (True, True, True), 1e-2)
    with pytest.raises(ValueError, match="causal lengths must be equal"):
        with_cudnn(Q, K, V, causal=True)
    with pytest.raises(ValueError, match="no sinks"):
        with_cudnn(*args, sinks=0.0)
