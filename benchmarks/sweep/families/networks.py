"""Whole networks, each under the container that builds it."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax

import ccvjax as cx
from benchmarks.sweep.families import losses, sequences
from benchmarks.sweep.work import PROGRAM, Work, integers
from ccvjax import layers as L

LONG = ("predict", "step")
HEAD = 48


class Plain:
    """The layers of the peers. Each network is written once, for either of these classes."""

    relu, attention = jax.nn.relu, jax.nn.dot_product_attention
    lstm = sequences.as_lstm_layer(sequences.flax_lstm)

    def dense(x, kernel, bias):
        return x @ kernel + bias

    def conv(x, kernel, bias):
        return (
            lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            + bias
        )

    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def norm(x, scale, bias):
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * scale + bias

    def gelu(x):
        return jax.nn.gelu(x, approximate=False)

    def stack(block, x, params):
        return lax.scan(lambda x, one: (block(x, **one), None), x, params)[0]


class Torch:
    relu, gelu = torch.relu, F.gelu
    lstm = sequences.as_lstm_layer(sequences.torch_lstm)

    def attention(q, k, v, is_causal):
        return sequences.torch_attention(q, k, v, is_causal)

    def dense(x, kernel, bias):
        return F.linear(x, kernel.T, bias)

    def conv(x, kernel, bias):
        y = F.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), bias, padding=1)
        return y.permute(0, 2, 3, 1)

    def pool(x):
        return F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)

    def norm(x, scale, bias):
        return F.layer_norm(x, scale.shape, scale, bias)

    def stack(block, x, params):
        leaves, structure = jax.tree.flatten(params)
        for one in zip(*leaves, strict=True):
            x = block(x, **structure.unflatten(one))
        return x


def _network(name: str, model, peer, x, labels, note: str, through, **options) -> Work:
    loss = losses.mean_of(
        cx.losses.softmax_cross_entropy,
        lambda logits, y: losses.from_logits(logits.astype(jnp.float32), y),
        lambda logits, y: losses.torch_from_logits(logits.flatten(0, -2).float(), y.flatten()),
        labels,
    )
    return Work(name, model, peer(Plain), peer(Torch), [x], note, through, loss=loss, **options)


def _mlp(batch: int, inputs: int, width: int, classes: int, through) -> Work:
    def peer(f):
        return lambda x, Dense_0, Dense_1, Dense_2: f.dense(
            f.relu(f.dense(f.relu(f.dense(x, **Dense_0)), **Dense_1)), **Dense_2
        )

    model = cx.Sequential([L.Dense(width), L.ReLU(), L.Dense(width), L.ReLU(), L.Dense(classes)])
    rest = (batch, inputs), integers(classes, batch), f"MLP of {width}", through
    return _network("Sequential", model, peer, *rest)


def _convnet(batch: int, pixels: int, widths: tuple[int, ...], through) -> Work:
    def peer(f):
        def run(x, Dense_0, **convolutions):
            for name in sorted(convolutions):
                x = f.pool(f.relu(f.conv(x, **convolutions[name])))
            return f.dense(x.mean((1, 2)), **Dense_0)

        return run

    stages = [[L.Conv(n, (3, 3), padding="same"), L.ReLU(), L.MaxPool((2, 2))] for n in widths]
    body = [layer for stage in stages for layer in stage]
    model = cx.Sequential([*body, L.ReduceMean((1, 2), False), L.Dense(10)])
    rest = (batch, pixels, pixels, 3), integers(10, batch), "convolutional network", through
    return _network("Sequential", model, peer, *rest)


def _tagger(batch: int, time: int, width: int, through) -> Work:
    def peer(f):
        return lambda x, LSTM_0, Dense_0: f.dense(f.lstm(x, **LSTM_0), **Dense_0)

    x = cx.Input()
    model = cx.Model(x, L.Dense(17)(L.LSTM(width)(x)))
    rest = (batch, time, 50), integers(17, batch, time), f"LSTM of {width}", through
    return _network("Model", model, peer, *rest)


def _heads(x):
    return x.reshape(*x.shape[:2], -1, HEAD)


def _block(width: int) -> cx.Model:
    x = cx.Input()
    normed = L.LayerNorm()(x)
    q, k, v = (L.Dense(width)(normed).pipe(_heads) for _ in range(3))
    y = x + L.Dense(width)(L.Attention(causal=True)(q, k, v).pipe(lambda x: lax.collapse(x, 2)))
    hidden = L.GELU()(L.Dense(4 * width)(L.LayerNorm()(y)))
    return cx.Model(x, y + L.Dense(width)(hidden), name="block")


def _decoder(batch: int, length: int, width: int, depth: int, classes: int, through) -> Work:
    def peer(f):
        def block(x, LayerNorm_0, LayerNorm_1, **dense):
            *projections, out, up, down = (dense[name] for name in sorted(dense))
            normed = f.norm(x, **LayerNorm_0)
            q, k, v = (_heads(f.dense(normed, **p)) for p in projections)
            x = x + f.dense(f.attention(q, k, v, is_causal=True).reshape(x.shape), **out)
            return x + f.dense(f.gelu(f.dense(f.norm(x, **LayerNorm_1), **up)), **down)

        return lambda x, Repeat_0, Dense_0: f.dense(f.stack(block, x, Repeat_0["block"]), **Dense_0)

    model = cx.Sequential([L.Repeat(_block(width), depth), L.Dense(classes)])
    note = f"decoder of {depth} blocks to {classes}"
    rest = (batch, length, width), integers(classes, batch, length), note, through
    return _network("Repeat", model, peer, *rest)


def works() -> Iterator[Work]:
    yield _mlp(24, 50, 100, 7, PROGRAM)
    yield _convnet(1, 45, (20, 40), PROGRAM)
    yield _tagger(3, 29, 72, PROGRAM)
    yield _tagger(40, 61, 200, LONG)
    yield _decoder(1, 33, 96, 2, 1000, PROGRAM)
    for work in (
        _mlp(501, 700, 1000, 1000, LONG),
        _convnet(21, 52, (40, 72, 136), LONG),
        _decoder(2, 601, 192, 3, 6007, LONG),
    ):
        yield work
        yield work.in_bfloat16(through=LONG)
