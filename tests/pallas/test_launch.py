"""The checks that kernels rely on pass a right kernel, and catch a planted fault."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

from ccvjax.ops.sharding import per_device
from tests.support.checks import assert_close, normal
from tests.support.kernels import (
    ON_GPU,
    assert_compiles_for_h100,
    assert_lowers,
    raises_race,
)

pytestmark = pytest.mark.kernel
interpreted = pytest.mark.skipif(ON_GPU, reason="interpreted on CPUs")


def gpu_square(x, *, interpret, wait_late=False):
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from ccvjax.pallas.launch import gpu_kernel, probe_operands

    size = x.shape[-1]

    def body(x_ref, out_ref, left, right, arrived):
        def product(accumulator):
            probe_operands(left, right, interpret=interpret)
            plgpu.wgmma(accumulator, left, right)
            return accumulator[...]

        for tile in (left, right):
            plgpu.copy_gmem_to_smem(x_ref, tile, arrived)
        if not wait_late:
            plgpu.barrier_wait(arrived)
        out_ref[...] = pl.run_scoped(product, plgpu.ACC((size, size), jnp.float32))
        if wait_late:
            plgpu.barrier_wait(arrived)

    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(x.shape, jnp.float32),
        scratch_types=[*2 * [plgpu.SMEM(x.shape, x.dtype)], plgpu.Barrier(num_arrivals=2)],
    )(x)


def tpu_double(x, *, interpret, wait_late=False):
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    from ccvjax.pallas.launch import tpu_kernel

    def body(x_ref, out_ref, tile, arrived):
        copy = pltpu.make_async_copy(x_ref, tile, arrived)
        copy.start()
        if not wait_late:
            copy.wait()
        out_ref[...] = 2 * tile[...]
        if wait_late:
            copy.wait()

    return tpu_kernel(
        body,
        interpret=interpret,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
    )(x)


@interpreted
def test_a_wgmma_on_a_tile_that_has_not_arrived_is_caught():
    x = jnp.asarray(normal(0, 64, 64), jnp.bfloat16)
    with raises_race():
        jax.jit(functools.partial(gpu_square, interpret=True, wait_late=True))(x)
    square = jax.jit(functools.partial(gpu_square, interpret=True))(x)
    assert_close(square, x.astype(jnp.float32) @ x.astype(jnp.float32))


@interpreted
def test_a_read_before_its_dma_has_finished_is_caught():
    x = normal(0, 8, 128)
    with raises_race():
        jax.jit(functools.partial(tpu_double, interpret=True, wait_late=True))(x)
    assert_close(jax.jit(functools.partial(tpu_double, interpret=True))(x), 2 * x)


def test_kernels_lower_without_their_device():
    x = jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)
    assert_lowers(functools.partial(gpu_square, interpret=False), "cuda", x)
    assert_lowers(functools.partial(tpu_double, interpret=False), "tpu", x)


def test_a_kernel_compiles_for_four_h100s_that_share_the_batch():
    squares = per_device(jax.vmap(functools.partial(gpu_square, interpret=False)), [True])
    x = jax.ShapeDtypeStruct((8, 64, 64), jnp.bfloat16)
    assert_compiles_for_h100(squares, x, devices=4, specs=[P("data")])


def test_a_kernel_that_spills_is_refused():
    # The accumulator alone needs 288 registers a thread.
    x = jax.ShapeDtypeStruct((192, 192), jnp.bfloat16)
    with pytest.raises(AssertionError, match="spill"):
        assert_compiles_for_h100(functools.partial(gpu_square, interpret=False), x)


def test_an_iota_in_a_layout_that_mosaic_miscounts_is_refused():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def body(_, out):
        columns = plgpu.broadcasted_iota(jnp.int32, out.shape, 1, layout=layout)
        out[...] = columns.astype(out.dtype)

    layout, x = plgpu.Layout.WGMMA_TRANSPOSED, jax.ShapeDtypeStruct((64, 8), jnp.bfloat16)
    with pytest.raises(Exception, match="iota would be wrong"):
        assert_compiles_for_h100(plgpu.kernel(body, out_type=x), x)
