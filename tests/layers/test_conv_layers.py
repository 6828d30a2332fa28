import jax
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close, normal

KEY = jax.random.key(0)
BATCH = np.array([[1.0], [3.0]])


def initialised(layer, x):
    return jax.jit(layer.init_with_output)(KEY, x)


def test_conv_has_flax_parameters_and_ccv_initialisers():
    y, variables = initialised(L.Conv(64, (3, 2), strides=2, groups=2), np.ones((1, 7, 6, 8)))
    kernel, bias = variables["params"]["kernel"], variables["params"]["bias"]
    assert kernel.shape == (3, 2, 4, 64)
    assert 0.49 < np.abs(kernel).max() <= 0.5
    assert not bias.any()
    assert_close(y, np.broadcast_to(kernel.sum((0, 1, 2)), (1, 3, 3, 64)))


@pytest.mark.parametrize(
    "make",
    [
        lambda **layout: L.Conv(3, 2, padding="same", **layout),
        lambda **layout: L.MaxPool((2, 1), **layout),
        lambda **layout: L.AvgPool(None, **layout),
        lambda **layout: L.GroupNorm(2, **layout),
    ],
)
def test_channels_first_gives_the_same_numbers(make):
    x = normal(0, 2, 4, 5, 6)
    expected, variables = initialised(make(), x)
    y = jax.jit(make(format="NCHW").apply)(variables, np.moveaxis(x, -1, 1))
    assert_close(np.moveaxis(y, 1, -1), expected)


def test_relu_passes_nan_and_has_no_gradient_at_zero():
    x = np.array([-1, 0, 2, np.nan], np.float32)
    np.testing.assert_array_equal(L.ReLU().apply({}, x), [0, 0, 2, np.nan])
    assert jax.grad(lambda x: L.ReLU().apply({}, x).sum())(x[:3]).tolist() == [0, 0, 1]


@pytest.mark.parametrize("checkpoint", [None, True])
def test_batch_norm_moves_its_statistics_once_a_step_and_not_in_init(checkpoint):
    layer = L.BatchNorm(epsilon=0, checkpoint=checkpoint)
    variables = layer.init(KEY, BATCH, train=True)
    assert_close(variables["batch_stats"], {"mean": np.zeros(1), "var": np.ones(1)}, 0)
    y, changed = layer.apply(variables, 2 * BATCH - 2, train=True, mutable="batch_stats")
    assert_close(y, np.array([[-1], [1]]))
    assert_close(changed["batch_stats"], {"mean": np.array([0.2]), "var": np.array([1.3])})


@pytest.mark.parametrize(("trainable", "train"), [(None, False), (False, True)])
def test_batch_norm_uses_stored_statistics_in_test_mode_and_when_frozen(trainable, train):
    stored = {"mean": np.array([1.0]), "var": np.array([3.0])}
    variables = {
        "params": {"scale": np.array([5.0]), "bias": np.array([1.0])},
        "batch_stats": stored,
    }
    layer = L.BatchNorm(epsilon=1, trainable=trainable)
    y, changed = layer.apply(variables, BATCH, train=train, mutable="batch_stats")
    assert_close((y, changed["batch_stats"]), (np.array([[1], [6]]), stored))


def test_batch_norm_joins_statistics_across_a_named_axis():
    layer = L.BatchNorm(axis_name="parts")
    variables = layer.init(KEY, BATCH, train=True)
    run = jax.vmap(
        lambda x: layer.apply(variables, x, train=True, mutable="batch_stats")[0], axis_name="parts"
    )
    assert_close(run(BATCH[:, None]), np.array([[[-1]], [[1]]]))


def test_the_constant_scale_multiplies_the_bias_too():
    params = {"scale": np.array([1.0, 2.0]), "bias": np.array([10.0, 20.0])}
    y = L.LayerNorm(epsilon=0, scale=3).apply({"params": params}, [[1, 3]])
    assert_close(y, np.array([[27, 66]]))
    y = L.RMSNorm(epsilon=0, scale=5, elementwise_affine=False).apply({}, [[1, 7]])
    assert_close(y, np.array([[1, 7]]))


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (L.LayerNorm(axis=(-1, 1)), {"scale": (3, 4), "bias": (3, 4)}),
        (L.LayerNorm(use_bias=False), {"scale": (4,)}),
        (L.RMSNorm(axis=1), {"scale": (3,)}),
        (L.GroupNorm(3, group_axis=1), {"scale": (3,), "bias": (3,)}),
        (L.GroupNorm(2, elementwise_affine=False), {}),
    ],
)
def test_norm_parameters_have_the_sizes_of_their_axes(layer, shapes):
    variables = jax.eval_shape(layer.init, KEY, np.zeros((2, 3, 4)))
    assert jax.tree.map(np.shape, variables.get("params", {})) == shapes


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Conv(6, 3, groups=4), "a divisor of 6"),
        (lambda: L.Conv(4, (3, 3), strides=(1, 1, 1)), "for 3 spatial axes"),
        (lambda: L.Conv(4, 3, padding="causal"), "padding must be"),
        (lambda: L.Conv(4, 3, format="CHWN"), "NHWC"),
        (lambda: L.MaxPool(-2), "window must be"),
        (lambda: L.BatchNorm(momentum=9), "between 0 and 1"),
        (lambda: L.LayerNorm(epsilon=-1), "at least 0"),
    ],
)
def test_bad_arguments_are_refused_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_error_names_the_layer_and_its_input():
    model = cx.Sequential([L.Conv(4, 3, groups=4, name="stem")])
    with pytest.raises(ValueError, match=r'Conv "stem", given float32\[1, 8, 8, 6\]: groups=4'):
        model.init(KEY, np.zeros((1, 8, 8, 6)))


@pytest.mark.parametrize("layer", [L.Conv(2, 1), L.ConvTranspose(2, 1)])
def test_a_bias_sums_its_gradient_in_float32(layer):
    x = np.ones((1, 1001, 1), jax.numpy.bfloat16)
    gradient = jax.jit(jax.grad(lambda v: layer.apply(v, x).astype(np.float32).sum()))
    assert gradient(layer.init(jax.random.key(0), x))["params"]["bias"].tolist() == [1001, 1001]
