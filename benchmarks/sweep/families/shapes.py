"""Layers that move, convert or make elements. PyTorch's views are made contiguous, as JAX's are."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.sweep.work import APPLY, Work, sized
from ccvjax import layers as L

SMALL, LARGE = (1, 37, 1000), (7, 211, 1000)


def _same(x, *_):
    return x


def _debug(x):
    jax.debug.callback(lambda _: None, x)
    return x


def _exchange(split, join):
    return lambda *xs: [
        join(parts, -1) for parts in zip(*(split(x, 2, -1) for x in xs), strict=True)
    ]


# layer, JAX, PyTorch
ONE_INPUT = [
    *((layer, _same, _same) for layer in (L.Identity(), L.Contiguous(), L.Copy(), L.Send(0))),
    (L.Debug(lambda _: None), _debug, _same),
    (L.Lambda(jnp.negative), jnp.negative, torch.neg),
    (L.Dynamic(lambda x: L.ScalarMul(x.shape[-1])), lambda x: 1000 * x, lambda x: 1000 * x),
    (L.Cast(jnp.float16), lambda x: x.astype(jnp.float16), torch.Tensor.half),
    (L.Flatten(), lambda x: x.reshape(len(x), -1), lambda x: x.flatten(1)),
    (L.Reshape((-1, 250)), lambda x: x.reshape(-1, 250), lambda x: x.reshape(-1, 250)),
    (L.Transpose(), lambda x: x.mT, lambda x: x.mT.contiguous()),
    (L.Permute((1, 0, 2)), lambda x: x.swapaxes(0, 1), lambda x: x.swapaxes(0, 1).contiguous()),
    (L.Chunk(4), lambda x: jnp.split(x, 4, -1), lambda x: x.chunk(4, -1)),
    (L.RotateHalf(), lambda x: jnp.roll(x, 500, -1), lambda x: x.roll(500, -1)),
    (
        L.Pad((0, 1, 2), (0, 3, 1)),
        lambda x: jnp.pad(x, ((0, 0), (1, 3), (2, 1))),
        lambda x: F.pad(x, (2, 1, 1, 3)),
    ),
]
TWO_INPUTS = [
    (L.Extract(0), _same, _same),
    (L.Concat(), lambda *xs: jnp.concatenate(xs, -1), lambda *xs: torch.cat(xs, -1)),
    (L.AllToAll(2, -1), _exchange(jnp.split, jnp.concatenate), _exchange(torch.chunk, torch.cat)),
]
# These have no gradient.
CONSTANT = [
    (L.Set(2.0), lambda x: jnp.full_like(x, 2), lambda x: torch.full_like(x, 2)),
    (L.Scalar(2.0), lambda x: jnp.full(1, 2, x.dtype), lambda x: x.new_full([1], 2)),
]


def works() -> Iterator[Work]:
    for table, count in ((ONE_INPUT, 1), (TWO_INPUTS, 2)):
        for layer, *peers in table:
            yield from sized(type(layer).__name__, layer, *peers, [SMALL] * count, [LARGE] * count)
    for layer, *peers in CONSTANT:
        name = type(layer).__name__
        yield from sized(name, layer, *peers, [SMALL], [LARGE], through=("apply", "predict"))
    for shape in (SMALL, LARGE):
        note = "x".join(map(str, shape))
        zeros = lambda s=shape: jnp.zeros(s), lambda s=shape: torch.zeros(s)
        yield Work("Variable", L.Variable(shape), *zeros, [], note, ["apply"])
        copies = lambda value: value, lambda value: value.clone()
        yield Work("Parameter", L.Parameter(shape), *copies, [], note, APPLY)
    yield from sized(
        "CmdExec",
        L.CmdExec(lambda x, gain: x * gain, {"gain": jnp.ones(1000)}),
        *[lambda x, gain: x * gain] * 2,
        [SMALL],
        [LARGE],
    )
    yield from sized(
        "Move",
        L.Move((0, 5, 0)),
        lambda x, cache: jax.lax.dynamic_update_slice(cache, x, (0, 5, 0)),
        lambda x, cache: cache.slice_scatter(x, 1, 5, 5 + x.shape[1]),
        [(1, 1, 1000), SMALL],
        [(7, 101, 1000), LARGE],
    )
    yield Work(
        "Pad",
        L.Pad((0, 2, 2), (0, 2, 2), "reflect"),
        lambda x: jnp.pad(x, ((0, 0), (2, 2), (2, 2), (0, 0)), "reflect"),
        lambda x: F.pad(x.permute(0, 3, 1, 2), (2,) * 4, "reflect").permute(0, 2, 3, 1),
        [(5, 75, 75, 40)],
        "reflect",
    )
    yield Work(
        "Permute",
        L.Permute((0, 3, 1, 2)),
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x.permute(0, 3, 1, 2).contiguous(),
        [(9, 201, 201, 3)],
        "to NCHW",
    )
