"""A data-parallel step gathers nothing, and each of four devices does about a quarter of it."""

import jax
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.kernels import h100_mesh, kernel_test
from tests.support.programs import flops, transformer_block


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def convolutional():
    layers = [L.Conv(32, (3, 3), padding="same"), L.BatchNorm(), L.ReLU(), L.MaxPool((2, 2))]
    layers += [L.Conv(32, (3, 3), padding="same", groups=32), L.Conv(32, (3, 3)), L.AvgPool((2, 2))]
    return cx.Sequential([*layers, L.Flatten(), L.Dense(10)]), spec(16, 16, 16, 32)


def decoder():
    layers = [L.Embedding(600, 32), transformer_block(32), L.Dense(600)]
    return cx.Sequential(layers), spec(8, 512, dtype=np.int32)


def experts():
    return cx.Sequential([L.MixtureOfExperts(4, 64), L.Dense(10)]), spec(8, 256, 32)


def roi_head():
    features, boxes = cx.Input(), cx.Input()
    pooled = L.ROIAlign((3, 3))(L.Dense(32)(features), boxes)
    return cx.Model([features, boxes], L.Dense(10)(pooled)), (spec(8, 16, 16, 8), spec(8, 32, 4))


def compiled_step(network, devices):
    model, inputs = network()
    options = {"loss": cx.losses.softmax_cross_entropy, "optimizer": optax.sgd(0.1)}
    return cx.compile(model, inputs, devices=devices, **options).lower().compile()


def assert_divided(network, one, four):
    step = compiled_step(network, four)
    assert "all-gather" not in step.as_text()
    assert flops(step) <= 0.3 * flops(compiled_step(network, one))


NETWORKS = pytest.mark.parametrize("network", [convolutional, decoder, experts, roi_head])


@NETWORKS
def test_on_the_cpu(network):
    assert_divided(network, 1, 4)


@kernel_test()
@NETWORKS
def test_compiled_for_h100s(network):
    assert_divided(network, h100_mesh(1), h100_mesh(4))
