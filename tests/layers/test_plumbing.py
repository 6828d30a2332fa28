import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.layers import gradient, run


def test_copy_outlives_the_buffer_that_it_came_from():
    x = jnp.arange(3)

    y = L.Copy().apply({}, x)
    x.delete()

    assert y.tolist() == [0, 1, 2]


def test_extract_picks_one_output_of_the_layer_before():
    assert run(cx.Sequential([L.Sort(), L.Extract(1)]), np.array([7, 5, 6])).tolist() == [1, 2, 0]


def test_cast_truncates_to_an_integer_and_casts_the_gradient_back():
    assert run(L.Cast(jnp.int32), np.array([-1.7, 1.7])).tolist() == [-1, 1]
    to_half = jax.grad(lambda x: L.Cast(jnp.float16).apply({}, x))
    assert to_half(jnp.float32(2)).dtype == jnp.float32


def test_no_gradient_passes_set():
    assert gradient(L.Set(4), np.array([1, np.nan])) == [[0, 0]]


def test_move_overwrites_a_block_and_splits_the_gradient():
    layer, source, destination = L.Move([1]), np.array([7, 8.0]), np.arange(4.0)

    assert run(layer, source, destination).tolist() == [0, 7, 8, 3]
    assert gradient(layer, source, destination, weights=np.arange(1, 5)) == [[2, 3], [1, 0, 0, 4]]


def test_move_fills_a_cache_at_a_traced_position():
    @jax.jit
    def write(cache, position):
        return L.Move().apply({}, jnp.full((1, 1), position + 10.0), cache, (0, position))

    cache = write(write(jnp.zeros((1, 3)), 0), 2)

    assert cache.tolist() == [[10, 0, 12]]
    assert np.isnan(write(cache, 3)).any()
    assert np.isnan(write(cache, -1)).any()
    with pytest.raises(ValueError, match="axis 0 offset 3 is out of range"):
        run(L.Move([3]), np.ones(2), np.zeros(4))


def test_a_variable_is_assembled_by_moves():
    a, b = cx.Input(), cx.Input()
    buffer = L.Variable([4], dtype=jnp.int32)()
    model = cx.Model([a, b], L.Move([3])(b, L.Move([0])(a, buffer)))

    y = run(model, np.array([1, 2]), np.array([9]))

    assert y.dtype == jnp.int32
    assert y.tolist() == [1, 2, 0, 9]


def test_debug_sees_every_run_though_nothing_reads_its_result():
    seen = []
    x = cx.Input()
    probe = L.Debug(lambda *values: seen.append([v.tolist() for v in values]))(x, -x)
    program = cx.compile(cx.Model(x, L.Exp()(x).add_dependencies(probe)), np.zeros(1))
    state = program.init(jax.random.key(0))

    for value in (1, 2):
        program.predict(state, np.full(1, float(value)))
        jax.effects_barrier()

    assert seen == [[[1], [-1]], [[2], [-2]]]
