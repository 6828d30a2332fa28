"""A data-parallel step gathers nothing, and each of four devices does about a quarter of it."""

import math
import re

import jax
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.kernels import h100_mesh
from tests.support.programs import transformer_block

DOT = re.compile(r" dot\(%([^,]+),.*lhs_contracting_dims=\{([\d,]+)")
CUBLAS = re.compile(r' custom-call\(%([^,]+),.*"lhs_contracting_dimensions":\[([^]]+)')


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def convolutional():
    layers = [L.Conv(32, (3, 3), padding="same"), L.BatchNorm(), L.ReLU(), L.MaxPool((2, 2))]
    layers += [L.Conv(32, (3, 3), padding="same", groups=32), L.Conv(32, (3, 3)), L.AvgPool((2, 2))]
    return cx.Sequential([*layers, L.Flatten(), L.Dense(10)]), spec(16, 16, 16, 32)


def decoder():
    layers = [L.Embedding(600, 32), transformer_block(32), L.Dense(600)]
    return cx.Sequential(layers), spec(32, 256, dtype=np.int32)


def experts():
    return cx.Sequential([L.MixtureOfExperts(4, 64), L.Dense(10)]), spec(8, 64, 32)


def roi_head():
    features, boxes = cx.Input(), cx.Input()
    pooled = L.ROIAlign((3, 3))(L.Dense(32)(features), boxes)
    return cx.Model([features, boxes], L.Dense(10)(pooled)), (spec(8, 16, 16, 8), spec(8, 32, 4))


def flops(compiled):
    """Those of the products and convolutions. XLA's own analysis counts a loop's body once."""
    shapes, totals, name = {}, {}, None
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            totals[name := header[1]] = 0
        elif match := re.match(r"\s+(?:ROOT )?%(\S+) = \(*\w+\[([\d,]*)\]", line):
            shape = shapes[match[1]] = [int(size) for size in match[2].split(",") if size]
            if dot := DOT.search(line) or CUBLAS.search(line):
                depth = math.prod(shapes[dot[1]][int(axis)] for axis in re.findall(r"\d+", dot[2]))
                totals[name] += 2 * depth * math.prod(shape)
            elif conv := re.search(r" convolution\(\S+ %([^)]+)\).*dim_labels=\w+_(\w+)->", line):
                depth = math.prod(
                    n for n, a in zip(shapes[conv[1]], conv[2], strict=True) if a != "o"
                )
                totals[name] += 2 * depth * math.prod(shape)
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
            called = re.findall(r"(?:calls|body|to_apply)=%([\w.\-]+)", line)
            totals[name] += (int(trips[1]) if trips else 1) * sum(totals[each] for each in called)
    return totals[name]


def compiled_step(network, devices):
    model, inputs = network()
    options = {"loss": cx.losses.softmax_cross_entropy, "optimizer": optax.sgd(0.1)}
    return cx.compile(model, inputs, devices=devices, **options).lower().compile()


def assert_divided(network, one, four):
    step = compiled_step(network, four)
    assert "all-gather" not in step.as_text()
    assert 0 < flops(step) <= 0.3 * flops(compiled_step(network, one))


NETWORKS = pytest.mark.parametrize("network", [convolutional, decoder, experts, roi_head])


@NETWORKS
def test_on_the_cpu(network):
    assert_divided(network, 1, 4)


@pytest.mark.kernel
@NETWORKS
def test_compiled_for_h100s(network):
    assert_divided(network, h100_mesh(1), h100_mesh(4))
