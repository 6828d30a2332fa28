"""The promises that hold for every public layer."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.ops.arrays import describe, is_float
from tests.support.catalogue import EXAMPLES
from tests.support.checks import assert_close, normal

KEY = jax.random.key(0)
every_layer = pytest.mark.parametrize("name", L.__all__)


def build(layer_name, **changes):
    return getattr(L, layer_name)(**EXAMPLES[layer_name].arguments | changes)


def positive(seed, shape):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32)


def arrays(inputs):
    return [positive(i, x) if isinstance(x, tuple) else x for i, x in enumerate(inputs)]


def test_every_layer_has_an_example():
    assert sorted(EXAMPLES) == sorted(L.__all__)


@every_layer
def test_a_wrong_argument_fails_at_construction(name):
    fields = inspect.signature(getattr(L, name)).parameters.keys() - {"name", "parent"}
    if name == "Model":
        fields -= {"graph", "layers"}  # It fills these in itself.
    # No argument takes a set.
    nonsense = [(field, {"nonsense"}) for field in sorted(fields)]

    for field, value in [*nonsense, *EXAMPLES[name].wrong_arguments.items()]:
        with pytest.raises((TypeError, ValueError)) as refusal:
            build(name, **{field: value})
            pytest.fail(f"{name} took {field}={value}.")
        assert field in str(refusal.value) or repr(value) in str(refusal.value)


@every_layer
def test_wrong_inputs_fail_at_compile_with_the_path_what_came_and_what_is_needed(name):
    example = EXAMPLES[name]
    inputs = arrays(
        [*example.inputs, (7,)] if example.wrong_inputs is None else example.wrong_inputs
    )
    layer = build(name, name="culprit")
    model = cx.Sequential([cx.Sequential([layer], name="block")])

    with pytest.raises((TypeError, ValueError, IndexError)) as refusal:
        cx.compile(model, *inputs)

    came = re.escape(describe(jax.eval_shape(lambda: inputs)) or "no input")
    assert re.match(
        rf'(?s)\w+ "block/culprit.*", given {came}: .*{example.need}', str(refusal.value)
    )


@every_layer
def test_the_gradient_is_true_and_vmap_changes_nothing(name):
    layer, example, step = build(name), EXAMPLES[name], 1e-3
    inputs = arrays(example.inputs)
    shapes, structure = jax.tree.flatten(jax.eval_shape(layer.init, KEY, *inputs))
    point = inputs + [normal(10 + i, *x.shape) / 2 for i, x in enumerate(shapes)]
    varied = [i for i, x in enumerate(point) if is_float(x) and i not in example.coordinates]
    direction = {i: normal(50 + i, *point[i].shape) for i in varied}

    def measure(*point):
        variables = structure.unflatten(point[len(inputs) :])
        options = {"train": True, "rngs": {"dropout": KEY}, "mutable": ["batch_stats"]}
        outputs = jax.tree.leaves(layer.apply(variables, *point[: len(inputs)], **options)[0])
        return sum(((y * normal(7, *y.shape)).sum() for y in outputs if is_float(y)), 0.0), outputs

    @jax.jit
    def run(point, line):
        gradients, outputs = jax.grad(lambda p: measure(*p), has_aux=True, allow_int=True)(point)
        slope = sum((gradients[i] * direction[i]).sum() for i in varied)
        return slope, outputs, jax.vmap(measure, axis_size=3)(*line)

    # Three examples: a step back along the direction, the point itself, and a step ahead.
    line = [
        np.stack([x + t * direction[i] if i in varied else x for t in (-step, 0, step)])
        for i, x in enumerate(point)
    ]
    with jax.default_matmul_precision("highest"):
        slope, outputs, (totals, mapped) = jax.device_get(run(point, line))

    assert_close([y[1] for y in mapped], outputs)
    assert slope == pytest.approx((totals[2] - totals[0]) / (2 * step), rel=1e-2, abs=3e-3)


@every_layer
def test_bfloat16_stays_bfloat16(name):
    example = EXAMPLES[name]
    inputs = [
        x.astype(jnp.bfloat16) if is_float(x) and i not in example.coordinates else x
        for i, x in enumerate(arrays(example.inputs))
    ]
    # With no float among its inputs, a layer can only be told.
    layer = build(name) if any(map(is_float, inputs)) else build(name, dtype=jnp.bfloat16)

    outputs, variables = jax.eval_shape(layer.init_with_output, KEY, *inputs)

    types = tuple(y.dtype for y in jax.tree.leaves(outputs) if y.dtype != jnp.int32)
    assert types == (example.dtypes or (jnp.bfloat16,) * len(types))
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves(variables))
