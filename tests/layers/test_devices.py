import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_matches, normal
from tests.support.layers import run


@pytest.fixture
def devices():
    if jax.local_device_count() < 4:
        pytest.skip("needs 4 devices")
    return jax.local_devices()[:4]


def on_each_device(layer, devices, spec=("d",)):
    mesh = jax.sharding.Mesh(devices, "d")
    return jax.shard_map(
        lambda *xs: layer.apply({}, *xs), mesh=mesh, in_specs=P(*spec), out_specs=P(*spec)
    )


def test_send_moves_the_values_and_the_gradient_returns(devices):
    x = jax.device_put(jnp.array([1, 2.0]), devices[1])

    y, pull_back = jax.vjp(lambda x: L.Send(3).apply({}, x * x), x)
    (gradient,) = pull_back(y)

    assert (y.tolist(), y.devices()) == ([1, 4], {devices[3]})
    assert (gradient.tolist(), gradient.devices()) == ([2, 16], {devices[1]})


def test_send_by_axis_name_reaches_one_position_or_goes_round(devices):
    x = np.array([1, 2, 3, 4.0])
    one = on_each_device(L.Send(3, "d", source=1), devices)
    ring = L.Send([1, 2, 3, 0], "d")

    assert jax.jit(one)(x).tolist() == [0, 0, 0, 2]
    assert jax.jit(jax.grad(lambda y: one(y) @ x))(x).tolist() == [0, 4, 0, 0]
    assert jax.pmap(lambda x: ring.apply({}, x), "d", devices=devices)(x).tolist() == [4, 1, 2, 3]


def test_all_to_all_leaves_each_output_on_the_device_of_its_input(devices):
    inputs = jax.device_put((jnp.arange(4.0), jnp.arange(10.0, 14)), (devices[2], devices[1]))

    outputs, pull_back = jax.vjp(lambda *xs: L.AllToAll(2, 0).apply({}, *xs), *inputs)
    gradients = pull_back(outputs)

    assert [y.tolist() for y in outputs] == [[0, 1, 10, 11], [2, 3, 12, 13]]
    assert [g.tolist() for g in gradients] == [x.tolist() for x in inputs]
    for arrays in (outputs, gradients):
        assert [x.devices() for x in arrays] == [{devices[2]}, {devices[1]}]


def test_all_to_all_by_axis_name_equals_the_form_with_a_list(devices):
    x = normal(0, 4, 3, 8)
    layer = L.AllToAll(4, -1, axis_name="d")

    exchanged = jax.pmap(lambda x: layer.apply({}, x), "d", devices=devices)(x)

    expected = np.einsum("irjp->jrip", x.reshape(4, 3, 4, 2)).reshape(x.shape)
    np.testing.assert_array_equal(exchanged, expected)
    np.testing.assert_array_equal(run(L.AllToAll(4, -1), *x), expected)


def test_sequence_parallel_attention_equals_the_plain_one(devices):
    q, k, v = (normal(seed, 2, 12, 4, 5) for seed in range(3))
    inputs = [cx.Input() for _ in range(3)]
    # Each device trades a quarter of the sequence for a quarter of the heads, and back.
    by_heads = [L.AllToAll(4, 2, concat_axis=1, axis_name="d")(x) for x in inputs]
    output = L.AllToAll(4, 1, concat_axis=2, axis_name="d")(L.Attention(causal=True)(*by_heads))
    parallel = on_each_device(cx.Model(inputs, output), devices, (None, "d"))

    assert_matches(parallel, lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True), q, k, v)
    program = jax.jit(parallel).lower(q, k, v).compile().as_text()
    assert "all-to-all" in program
    assert "all-gather" not in program


def test_a_mapped_layer_is_initialised_outside_its_axis_but_does_not_run_there():
    model = cx.Sequential([L.Send(1, "d"), L.AllToAll(2, 0, 1, "d"), L.Dense(5)])

    variables = jax.eval_shape(model.init, jax.random.key(0), np.zeros((4, 3)))

    assert variables["params"]["Dense_0"]["kernel"].shape == (6, 5)
    with pytest.raises(ValueError, match="inside a shard_map or pmap with the axis 'd'"):
        run(L.AllToAll(2, 0, axis_name="d"), np.zeros(2))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (L.AllToAll(2, 0, axis_name="d"), "count needs to be 4"),
        (L.Send(4, "d"), "need to match the 4 positions"),
        (L.Send([1, 0], "d"), "need to match the 4 positions"),
        (L.Send(1000), "device_id needs to be below"),
    ],
)
def test_devices_that_are_not_there_are_refused(devices, layer, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(on_each_device(layer, devices), np.zeros(16))
