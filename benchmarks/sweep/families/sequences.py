"""Attention and the recurrent operations."""

import functools
from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.suites.recurrent import scan_over_tokens
from benchmarks.sweep.work import LARGE, SMALL, Work, normal, uniform
from ccvjax import layers as L
from ccvjax import ops


def torch_attention(q, k, v, causal=False):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    y = F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
    return y.transpose(1, 2)


def _attention(q, kv, causal: bool, through=None) -> Iterator[Work]:
    rest = (
        functools.partial(jax.nn.dot_product_attention, is_causal=causal),
        functools.partial(torch_attention, causal=causal),
        [q, kv, kv],
        "causal" * causal,
    )
    work = Work("attention", functools.partial(ops.attention, causal=causal), *rest)
    yield work
    if through:
        yield Work("Attention", L.Attention(causal=causal), *rest, through)
    if through is LARGE:
        yield work.in_bfloat16()


def flax_lstm(x, input_kernel, hidden_kernel, bias):
    params, parts = {}, (jnp.split(w, 4, -1) for w in (input_kernel, hidden_kernel, bias))
    for gate, from_input, from_hidden, offset in zip("ifgo", *parts, strict=True):
        params[f"i{gate}"] = {"kernel": from_input}
        params[f"h{gate}"] = {"kernel": from_hidden, "bias": offset}
    # Flax traces the initializer to check shapes, and its default refuses bfloat16.
    unused = {"recurrent_kernel_init": nn.initializers.zeros}
    cell = nn.OptimizedLSTMCell(len(hidden_kernel), param_dtype=x.dtype, **unused)
    return nn.RNN(cell).apply({"params": {"cell": params}}, x)


def torch_lstm(x, input_kernel, hidden_kernel, bias):
    # What `torch.nn.LSTM` calls, which takes the weights as arguments.
    weights = [input_kernel.T, hidden_kernel.T, bias, torch.zeros_like(bias)]
    zeros = x.new_zeros(1, len(x), len(hidden_kernel))
    return torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, bias.requires_grad, False, True)[0]


def as_lstm_layer(peer):
    return lambda x, ih_l0, hh_l0: peer(
        x, ih_l0["kernel"], hh_l0["kernel"], ih_l0["bias"] + hh_l0["bias"]
    )


def _lstm(batch: int, time: int, inputs: int, hidden: int, through) -> Iterator[Work]:
    x, peers = (batch, time, inputs), (flax_lstm, torch_lstm)
    kernels = [normal(n, 4 * hidden, scale=n**-0.5) for n in (inputs, hidden)]
    work = Work(
        "lstm",
        lambda x, *weights: ops.lstm(x, [ops.LSTMWeights(*weights)])[0],
        *peers,
        [x, *kernels, (4 * hidden,)],
        orders={1: (1, 0), 2: (1, 0)},
    )
    yield work
    if through is LARGE:
        yield work.in_bfloat16()
    layer_peers, orders = map(as_lstm_layer, peers), {"kernel": (1, 0)}
    yield Work("LSTM", L.LSTM(hidden), *layer_peers, [x], f"to {hidden}", through, orders=orders)


def _torch_delta(q, k, v, decay, beta, state):
    outputs = []
    for q_t, k_t, v_t, keep, rate in zip(
        *(x.unbind(1) for x in (q, k, v, decay.exp(), beta)), strict=True
    ):
        state = state * keep[..., None, None]
        delta = rate[..., None] * (v_t - (state @ k_t[..., None])[..., 0])
        state = state + delta[..., None] * k_t[..., None, :]
        outputs.append((state @ q_t[..., None])[..., 0])
    return torch.stack(outputs, 1)


def _delta(batch: int, time: int, heads: int, size: int, through) -> Iterator[Work]:
    tokens = batch, time, heads
    key = normal(*tokens, size, scale=size**-0.5)
    inputs = [key, key, key, uniform(-0.2, 0, *tokens), uniform(0, 1, *tokens)]
    rest = scan_over_tokens, _torch_delta, [*inputs, (batch, heads, size, size)]
    yield Work("gated_delta", lambda *args: ops.gated_delta(*args)[0], *rest)
    yield Work("GatedDelta", L.Sequential([L.GatedDelta(), L.Extract(0)]), *rest, "", through)


def works() -> Iterator[Work]:
    yield from _attention((1, 77, 3, 40), (1, 77, 3, 40), False, SMALL)
    yield from _attention((2, 701, 6, 48), (2, 701, 2, 48), True, LARGE)
    yield from _attention((3, 1, 12, 64), (3, 1501, 4, 64), False)
    yield from _lstm(1, 37, 3, 100, SMALL)
    yield from _lstm(45, 51, 150, 200, LARGE)
    yield from _delta(1, 19, 3, 24, SMALL)
    yield from _delta(2, 301, 3, 48, LARGE)
