import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax.ops import walsh_hadamard_transform
from tests.support.checks import assert_close, assert_transforms, normal, value_and_gradients
from tests.support.kernels import XLA, Backend


def columns(n, which):
    return (-1.0) ** np.bitwise_count(np.arange(n)[:, None] & which)


@pytest.mark.parametrize(
    ("shape", "backend"),
    [
        ((1,), None),
        ((3, 64), None),
        ((2, 3, 128), None),
        ((256,), None),
        ((3, 16384), None),
        ((2, 32), "reference"),
    ],
)
def test_values_and_gradients_are_products_with_sylvesters_matrix(shape, backend):
    x, n = normal(0, *shape), shape[-1]
    which = np.random.default_rng(0).permutation(n)[:128]
    run = functools.partial(walsh_hadamard_transform, scale=n**-0.5, backend=backend)
    y, (gradient,) = value_and_gradients(run, x)
    assert_close(np.asarray(y)[..., which], x @ columns(n, which) * n**-0.5)
    assert_close(np.asarray(gradient)[..., which], normal(7, *shape) @ columns(n, which) * n**-0.5)


def test_a_list_and_a_traced_scale():
    assert jax.jit(lambda s: walsh_hadamard_transform([1, 2, 3, 4], s))(0.5).tolist() == [
        5,
        -1,
        -2,
        0,
    ]


@pytest.mark.parametrize("backend", [XLA, Backend("xla", "cuda")], ids=["own", "gpu"])
@pytest.mark.parametrize("n", [2048, 8192])
def test_bfloat16_is_rounded_only_once(backend, n):
    x = jnp.asarray(np.random.default_rng(0).integers(-200, 200, (2, n)), jnp.bfloat16)
    exact = np.asarray(x, np.float64) @ columns(n, np.arange(0, n, 13))
    y = jax.jit(backend.bind(walsh_hadamard_transform))(x)[:, ::13]
    assert y.tolist() == exact.astype(jnp.bfloat16).tolist()


def test_it_works_under_every_transformation():
    matrix = columns(512, np.arange(512)).astype(np.float32) / 32
    run = functools.partial(walsh_hadamard_transform, scale=1 / 32)
    assert_transforms(run, lambda x: x @ matrix, [normal(0, 2, 512)], [True])


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 12)])
def test_other_sizes_are_refused(shape):
    with pytest.raises(ValueError, match="power of 2"):
        walsh_hadamard_transform(np.zeros(shape))
