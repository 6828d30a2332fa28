import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import layers as L
from ccvjax import ops
from tests.support.checks import assert_close, assert_transforms, normal, value_and_gradients
from tests.support.differences import assert_follows


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def loop(x, weights, state, lengths, directions):
    last_h, last_c = (np.array(part) for part in state)
    for first in range(0, len(weights), directions):
        y = np.zeros((*x.shape[:2], directions, last_h.shape[2]))
        for row, direction in np.ndindex(len(x), directions):
            w = weights[first + direction]
            h, c = last_h[first + direction, row], last_c[first + direction, row]
            for t in range(lengths[row])[:: -1 if direction else 1]:
                z = x[row, t] @ w.input_kernel + w.input_bias + h @ w.hidden_kernel + w.hidden_bias
                i, f, g, o = np.split(z, 4)
                c[:] = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                output = sigmoid(o) * np.tanh(c)
                y[row, t, direction] = h[:] = (
                    output if w.projection is None else output @ w.projection
                )
        x = y.reshape(*x.shape[:2], -1)
    return x, (last_h, last_c)


def arguments(layers=1, directions=1, outputs=3, batch=4, time=5):
    """An input of width 2, weights for a hidden size of 3, and a state."""
    weights = []
    for cell in range(layers * directions):
        inputs = 2 if cell < directions else directions * outputs
        shapes = [(inputs, 12), (outputs, 12), (12,), (12,)] + [(3, outputs)] * (outputs != 3)
        arrays = (normal(10 * cell + i, *shape) / 2 for i, shape in enumerate(shapes))
        weights.append(ops.LSTMWeights(*arrays))
    state = normal(98, len(weights), batch, outputs), normal(99, len(weights), batch, 3)
    return normal(97, batch, time, 2), weights, state


@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_every_option_follows_the_loop_and_padding_is_never_read(backend):
    lengths = [5, 2, 0, 4]
    x, weights, state = arguments(layers=2, directions=2, outputs=2)
    x[np.arange(5) >= np.array(lengths)[:, None]] = np.nan
    run = functools.partial(ops.lstm, lengths=lengths, bidirectional=True, backend=backend)
    assert_follows(run, functools.partial(loop, lengths=lengths, directions=2), x, weights, state)


@pytest.mark.parametrize(("batch", "time"), [(3, 6), (1, 1)])
def test_the_plain_case_follows_the_loop(batch, time):
    expected = functools.partial(loop, lengths=[time] * batch, directions=1)
    assert_follows(ops.lstm, expected, *arguments(batch=batch, time=time))


def test_it_works_under_every_transformation():
    x, weights, _ = arguments(time=2)

    def run(backend):
        return lambda x, *cell: ops.lstm(x, [ops.LSTMWeights(*cell)], backend=backend)[0]

    assert_transforms(run("xla"), run("reference"), (x, *weights[0][:2]), (True, False, False))


def test_bfloat16_stays_bfloat16_with_float32_gradients_for_the_weights():
    x, weights, state = arguments()
    low = value_and_gradients(ops.lstm, jnp.asarray(x, jnp.bfloat16), weights, state)
    assert {leaf.dtype for leaf in jax.tree.leaves(low[0])} == {jnp.dtype(jnp.bfloat16)}
    assert low[1][1][0].hidden_kernel.dtype == jnp.float32
    assert_close(low, value_and_gradients(ops.lstm, x, weights, state), 5e-2)


def test_a_bad_length_raises_or_makes_its_sequence_nan():
    x, weights, _ = arguments()
    with pytest.raises(ValueError, match="length 6 is out of range"):
        ops.lstm(x, weights, lengths=[5, 6, 1, 1])
    y, state = jax.jit(lambda n: ops.lstm(x, weights, lengths=n))(np.array([5, 6, -1, 0]))
    for result in (y[:, 0], state.h[0], state.c[0]):
        assert np.isnan(result).all(1).tolist() == [False, True, True, False]


def test_no_steps_leave_the_state_as_it_is():
    x, weights, state = arguments(time=0)
    y, last = jax.jit(ops.lstm)(x, weights, state)
    assert y.shape == (4, 0, 3)
    assert_close(tuple(last), state, 0)


def test_wrong_weights_and_states_are_named():
    x, (cell,), (h, c) = arguments(outputs=2)
    with pytest.raises(ValueError, match=r"weights\[0\].projection of shape \[3, 2\], got None"):
        ops.lstm(x, [cell._replace(projection=None)])
    with pytest.raises(ValueError, match=r"weights\[0\].input_kernel of shape \[1, 12\]"):
        ops.lstm(x[..., :1], [cell])
    with pytest.raises(ValueError, match=r"shapes \[1, 4, 2\] and \[1, 4, 3\]"):
        ops.lstm(x, [cell], (c, h))
    with pytest.raises(ValueError, match="two LSTMWeights a layer, got 1"):
        ops.lstm(x, [cell], bidirectional=True)


def variables(weights):
    params = {}
    for depth, cell in enumerate(weights):
        params[f"ih_l{depth}"] = {"kernel": cell.input_kernel, "bias": cell.input_bias}
        params[f"hh_l{depth}"] = {"kernel": cell.hidden_kernel, "bias": cell.hidden_bias}
    return {"params": params}


def test_the_layer_resumes_from_the_state_that_it_returned():
    x, weights, state = arguments(layers=2, time=6)
    layer = L.LSTM(3, 2, batch_first=False, return_state=True)
    run = jax.jit(lambda x, state: layer.apply(variables(weights), x.swapaxes(0, 1), state=state))
    _, middle = run(x[:, :3], state)
    y, last = run(x[:, 3:], tuple(middle))
    expected, expected_last = loop(x, weights, state, [6] * 4, 1)
    assert_close((y.swapaxes(0, 1), tuple(last)), (expected[:, 3:], expected_last))


def test_dropout_acts_between_layers_and_only_in_training():
    x, weights, state = arguments(layers=2, batch=64, time=1)
    layer, rngs = L.LSTM(3, 2, dropout=0.5), {"dropout": jax.random.key(0)}

    def run(train):
        apply = functools.partial(layer.apply, state=state, train=train, rngs=rngs)
        return np.asarray(jax.jit(apply)(variables(weights), x))

    def through(depth, x):
        return loop(x, [weights[depth]], [s[depth:][:1] for s in state], [1] * 64, 1)[0]

    assert_close(run(False), through(1, through(0, x)))
    # Each row must be the result of one of the eight masks, and every mask must turn up.
    options = np.stack([through(1, through(0, x) * 2 * np.array(m)) for m in np.ndindex(2, 2, 2)])
    errors = np.abs(options - run(True)).max((2, 3))
    assert errors.min(0).max() < 1e-5
    assert set(errors.argmin(0)) == set(range(8))
