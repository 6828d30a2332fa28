"""The kernels of the layer and RMS norms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from ccvjax import ops
from tests.support.checks import assert_transforms, normal
from tests.support.kernels import GPU, ON_GPU, assert_compiles_for_h100, assert_near

# A row takes part of a warp, a warp, two or four. The rows do not fill the last tile.
SIZES = [(37, 64), (29, 768)] + [(5003, 160), (8192, 1024), (1031, 1280), (2049, 4096)] * ON_GPU


def layer_norm(x, scale, bias):
    deviation = x - x.mean(-1, keepdims=True)
    return rms_norm(deviation, scale) + bias


def rms_norm(x, scale):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


@pytest.mark.kernel
@pytest.mark.parametrize(("rows", "width"), SIZES)
@pytest.mark.parametrize(
    ("op", "formula", "dtype", "tolerance"),
    [(ops.layer_norm, layer_norm, np.float32, 2e-5), (ops.rms_norm, rms_norm, jnp.bfloat16, 5e-3)],
)
def test_values_and_gradients(op, formula, dtype, tolerance, rows, width):
    x = (normal(0, 1, rows, width) + 30 * (op is ops.layer_norm)).astype(dtype)
    args = x, *(normal(seed, width) for seed in range(1, formula.__code__.co_argcount))
    assert_near(GPU.bind(op), formula, *args, tolerance=tolerance)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter cannot run under every transformation")
def test_transformations():
    args = normal(0, 4, 16, 64), normal(1, 64), normal(2, 64)
    assert_transforms(GPU.bind(ops.layer_norm), layer_norm, args, (True, False, False))


@pytest.mark.kernel
def test_the_kernels_compile_for_four_h100s():
    x, scale = jax.ShapeDtypeStruct((8, 1000, 2048), jnp.bfloat16), np.ones(2048, np.float32)

    def gradients(*args):
        return jax.vjp(ops.layer_norm, *args)[1](args[0])

    specs = [P("data"), P(), P()]
    assert_compiles_for_h100(gradients, x, scale, scale, kernels=2, devices=4, specs=specs)
