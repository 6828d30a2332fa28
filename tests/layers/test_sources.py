import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from ccvjax import ops
from tests.support.layers import run

KEY = jax.random.key(0)


def test_a_parameter_starts_at_zero_or_within_its_bound():
    def start(**options):
        return jax.jit(L.Parameter([1000], **options).init)(KEY)["params"]["value"]

    drawn = start(init_bound=0.5, param_dtype=jnp.float16)

    assert not start().any()
    assert drawn.dtype == jnp.float16
    assert -0.5 <= drawn.min() < -0.45 < 0.45 < drawn.max() <= 0.5


def test_a_scalar_has_the_type_given_lent_or_inherited():
    x = cx.Input()
    outputs = [L.Scalar(2)(), L.Scalar(2, dtype=jnp.int32)(), L.Scalar(2)(x)]

    results = run(cx.Model(x, outputs, dtype=jnp.bfloat16), np.float16([0, 0]))

    assert [y.dtype for y in results] == [jnp.bfloat16, jnp.int32, jnp.float16]
    assert [y.tolist() for y in results] == [[2]] * 3


def test_cmd_exec_trains_its_parameters_and_keeps_its_constants():
    layer = L.CmdExec(
        lambda x, gain, shift: x * gain + shift,
        params={"gain": lambda key, x: jnp.ones(x.shape[-1])},
        constants={"shift": np.array([10.0, 20.0])},
    )
    x = np.array([[1, 2]], np.float32)
    program = cx.compile(layer, x, loss=lambda y, _: y.sum(-1), optimizer=optax.sgd(1.0))

    state, metrics = program.step(program.init(KEY), x, x)

    assert metrics["loss"] == 33
    assert state.params["gain"].tolist() == [0, -1]
    assert state.collections["constants"]["shift"].tolist() == [10, 20]


def test_cmd_exec_makes_a_hot_op_a_layer_in_the_compute_type():
    op = functools.partial(ops.conv, strides=2)
    layer = L.CmdExec(op, {"kernel": [[[1.0]], [[10.0]]]}, dtype=jnp.bfloat16)

    y, variables = jax.jit(layer.init_with_output)(KEY, np.arange(4.0).reshape(1, 4, 1))

    assert (y.dtype, variables["params"]["kernel"].dtype) == (jnp.bfloat16, jnp.float32)
    assert y.ravel().tolist() == [10, 32]


def test_cmd_exec_refuses_a_parameter_that_cannot_be_trained():
    with pytest.raises(TypeError, match='"indices" needs floating-point values'):
        L.CmdExec(jnp.take, {"indices": [0, 1]}).init(KEY, np.zeros(2))
