"""PyTorch's formulas are written out in NumPy, on its own layouts."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy

import ccvjax as cx
from ccvjax import layers as L
from tests.io.support import assert_same, random, state_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def load(tmp_path):
    def load(tensors, like, **options):
        safetensors.numpy.save_file(tensors, tmp_path / "torch.safetensors")
        return cx.load(tmp_path / "torch.safetensors", like=like, **{"layout": "torch", **options})

    return load


def test_a_convolutional_network_gives_pytorchs_output(load):
    tensors = {
        "features.0.weight": random(4, 2, 2, 3),
        "features.0.bias": random(4),
        "features.1.weight": random(4, seed=1),
        "features.1.bias": random(4, seed=2),
        "features.1.running_mean": random(4, seed=3),
        "features.1.running_var": random(4, seed=4) ** 2,
        "features.1.num_batches_tracked": np.array(9),
        "fc.weight": random(3, 24),
        "fc.bias": random(3),
    }
    weight, bias, scale, shift, mean, variance, _, dense, dense_bias = tensors.values()
    x = random(2, 2, 4, 4)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (2, 3))
    y = np.einsum("nchwij,fcij->nhwf", windows, weight) + bias
    y = (y - mean) / np.sqrt(variance + 1e-5) * scale + shift
    expected = y.transpose(0, 3, 1, 2).reshape(2, -1) @ dense.T + dense_bias
    model = cx.Sequential([L.Conv(4, (2, 3)), L.BatchNorm(), L.Flatten(), L.Dense(3, name="fc")])
    x = x.transpose(0, 2, 3, 1)
    like, rename = state_of(model, x), {"features.0": "Conv_0", "features.1": "BatchNorm_0"}

    state = load(tensors, like, rename=rename, flattened={"fc": 4})

    np.testing.assert_allclose(jax.jit(model.apply)(state.variables, x), expected, 1e-4, 1e-4)
    with pytest.warns(UserWarning, match="flattened={'fc': 4}"):
        load(tensors, like, rename=rename)
    with pytest.raises(ValueError, match='pass layout="torch"'):
        load(tensors, like, layout=None)


class Upsampler(nn.Module):
    @nn.compact
    def __call__(self, x):
        return L.ConvTranspose(2, (3,), use_bias=False, name="up")(x)


def test_a_square_transposed_convolution_is_never_assumed_in_silence(load):
    x, weight = random(1, 4, 2), random(2, 2, 3)
    expected = np.zeros((1, 6, 2))
    for position, tap in np.ndindex(4, 3):
        expected[:, position + tap] += x[:, position] @ weight[:, :, tap]
    like = state_of(Upsampler(), x)

    state = load({"up.weight": weight}, like, model=cx.compile(Upsampler(), x))

    np.testing.assert_allclose(jax.jit(Upsampler().apply)(state.variables, x), expected, 1e-5, 1e-5)
    with pytest.warns(UserWarning, match="were assumed: {'up': 'Conv'}"):
        load({"up.weight": weight}, like)


def test_square_dense_kernels_turn_and_embeddings_and_norms_do_not(load):
    layers = [L.Embedding(3, 3, name="a"), L.LayerNorm(axis=(0, 1), use_bias=False, name="b")]
    model = cx.Sequential([*layers, L.Dense(3, use_bias=False, name="c")])
    a, b, c = (random(3, 3, seed=seed) for seed in range(3))
    tensors = {"model.a.weight": a, "model.b.weight": b, "model.c.weight": c, "tied.weight": a}

    state = load(tensors, state_of(model, np.arange(3)), rename={"model": ""}, skip="tied.*")

    assert_same(state.params, {"a": {"embedding": a}, "b": {"scale": b}, "c": {"kernel": c.T}})


def test_an_lstm_takes_its_matrices_by_their_names(load):
    like = state_of(cx.Sequential([L.LSTM(2, bidirectional=True, name="rnn")]), random(1, 3, 5))
    tensors, expected = {}, {}
    for seed, cell in enumerate(["ih_l0", "hh_l0", "ih_l0_reverse", "hh_l0_reverse"]):
        weight, bias = random(8, 5 if "ih" in cell else 2, seed=seed), random(8, seed=seed)
        tensors |= {f"rnn.weight_{cell}": weight, f"rnn.bias_{cell}": bias}
        expected[cell] = {"kernel": weight.T, "bias": bias}

    assert_same(load(tensors, like).params, {"rnn": expected})


def test_numbered_blocks_stack_into_a_repeat_in_the_order_of_their_numbers(load):
    block = cx.Sequential([L.Dense(2, use_bias=False, name="fc")])
    like = state_of(cx.Sequential([L.Repeat(block, 11, name="blocks")]), random(1, 2))
    weights = random(11, 2, 2)
    tensors = {f"blocks.{index}.fc.weight": weight for index, weight in enumerate(weights)}

    assert_same(jax.tree.leaves(load(tensors, like).params), [weights.swapaxes(1, 2)])
    tensors["blocks.11.fc.weight"] = tensors.pop("blocks.4.fc.weight")
    with pytest.raises(ValueError, match=r"missing: copy \[4\] .*\n  extra: copy \[11\]"):
        load(tensors, like)


def test_experts_stack_from_one_matrix_each(load):
    like = {"moe": {"router": random(4, 2), "gate_kernel": random(2, 4, 4)}}
    router, gates = random(2, 4), random(2, 4, 4, seed=1)
    tensors = {"moe.gate.weight": router} | {f"moe.experts.{e}.w1.weight": gates[e] for e in (0, 1)}
    rename = {"moe.gate.weight": "moe.router", "moe.experts.*.w1.weight": "moe.*.gate_kernel"}

    loaded = load(tensors, like, rename=rename)

    assert_same(loaded, {"moe": {"router": router.T, "gate_kernel": gates.swapaxes(1, 2)}})
