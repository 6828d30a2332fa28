import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import context
from ccvjax import layers as L
from ccvjax.ops.convolution import direct, winograd
from tests.support.checks import assert_close, normal


def network(**layout):
    return cx.Sequential(
        [
            *(L.Conv(6, 3, padding="same", **layout), L.BatchNorm(**layout), L.ReLU()),
            L.MaxPool(2, **layout),
            *(L.Conv(6, 3, padding=1, groups=6, **layout), L.BatchNorm(**layout), L.ReLU()),
            L.MaxPool(3, 2, 1, **layout),
            lambda x: x.reshape(len(x), -1),
            *(L.Dense(5), L.BatchNorm()),
        ]
    )


def random_variables(model, x):
    """Scales of both signs and one of 0, and statistics far from their first values."""

    def fill(path, spec):
        values = normal(len(jax.tree_util.keystr(path)), *spec.shape)
        values /= np.sqrt(values.size // spec.shape[-1], dtype=np.float32)
        name = path[-1].key
        values[0] *= name != "scale"
        return np.abs(values) + 0.5 if name in ("var", "bias") else values

    return jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), x))


def run(model, x, train, fuse):
    """The output, the new statistics and all gradients; and the fusions that took place."""

    def loss(params, x):
        y, changed = model.apply(
            {**variables, "params": params}, x, train=train, mutable="batch_stats"
        )
        return jnp.sin(y.astype(jnp.float32)).sum(), (y, changed)

    variables = random_variables(model, x)
    with context.taking_notes(fuse) as notes, cx.backend(None if fuse else "reference"):
        results = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables["params"], x)
    return results, [path[-1] for path, _ in notes.fusions]


@pytest.mark.parametrize(
    ("train", "layout", "fused"),
    [
        (True, "NHWC", {"BatchNorm_0", "BatchNorm_1", "MaxPool_0", "MaxPool_1", "Conv_1"}),
        (True, "NCHW", {"BatchNorm_0", "BatchNorm_1", "MaxPool_0", "MaxPool_1", "Conv_1"}),
        (False, "NHWC", {"BatchNorm_0", "BatchNorm_1", "BatchNorm_2", "MaxPool_0", "MaxPool_1"}),
    ],
)
@pytest.mark.usefixtures("cpu_lowerings")
def test_fusion_changes_no_output_statistic_or_gradient(train, layout, fused):
    model, x = network(format=layout), normal(0, 8, 6, 6, 6)
    (results, fusions), (expected, none) = (run(model, x, train, fuse) for fuse in (True, False))
    assert set(fusions) == fused
    assert not none
    assert_close(results, expected, 2e-4)


def test_a_result_that_is_fused_past_can_still_be_used():
    x = cx.Input()
    raw = L.Conv(4, 3, padding=1)(x)
    active = L.ReLU()(L.BatchNorm()(raw))
    model = cx.Model(x, L.AvgPool(2)(raw + L.Conv(4, 1)(active) + active) + L.MaxPool(2)(active))
    images = normal(0, 2, 4, 4, 3)
    assert_close(run(model, images, True, True)[0], run(model, images, True, False)[0])


def test_fused_layers_keep_the_compute_type_and_float32_statistics():
    model, x = network().clone(dtype=jnp.bfloat16), normal(0, 8, 6, 6, 6)
    variables = random_variables(model, x)
    for train in (True, False):
        with context.taking_notes():
            y, changed = jax.eval_shape(
                lambda train=train: model.apply(variables, x, train=train, mutable="batch_stats")
            )
        assert y.dtype == jnp.bfloat16
        assert {leaf.dtype.name for leaf in jax.tree.leaves(changed)} == {"float32"}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.usefixtures("cpu_lowerings")
def test_convolutions_read_through_the_layers_before_them_slice_by_slice(devices, monkeypatch):
    monkeypatch.setattr(winograd, "SLICE", 1000)
    monkeypatch.setattr(direct, "SLICE", 1000)
    model = cx.Sequential(
        [L.Conv(48, 1), L.BatchNorm(), L.ReLU(), L.Conv(48, 3, padding=1), L.Conv(4, 2, strides=3)]
    )
    x = normal(0, 21, 16, 12, 2)
    expected, _ = run(model, x, True, False)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("data",))
    with context.updated(mesh=mesh):
        results, fusions = run(model, x, True, True)
    assert {"Conv_1", "Conv_2"} <= set(fusions)
    # The gradients are sums over thousands of pixels.
    assert_close(*(jax.tree.map(lambda a: a / len(x), r) for r in (results, expected)))
