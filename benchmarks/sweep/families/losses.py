"""Losses and metrics, by themselves and at the end of a model."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
import torch
import torch.nn.functional as F

import ccvjax as cx
from benchmarks.sweep.work import Loss, Work, integers, normal, sized, uniform
from ccvjax import layers as L
from ccvjax import ops

SMALL, LARGE = (37, 1000), (1501, 1000)
each = {"reduction": "none"}
from_logits = optax.softmax_cross_entropy_with_integer_labels
torch_from_logits = functools.partial(F.cross_entropy, **each)


def _labels(*shape: int):
    return integers(shape[-1], *shape[:-1])


def _probabilities(*shape: int, fixed: bool = False):
    return uniform(0.05, 0.95, *shape, fixed=fixed)


def _targets(*shape: int):
    return _probabilities(*shape, fixed=True)


# name, JAX, PyTorch, predictions, targets
TABLE = [
    ("softmax_cross_entropy", from_logits, torch_from_logits, normal, _labels),
    (
        "categorical_cross_entropy",
        lambda p, y: -jnp.log(jnp.take_along_axis(p, y[:, None], -1)[:, 0]),
        lambda p, y: -p.gather(1, y[:, None])[:, 0].log(),
        _probabilities,
        _labels,
    ),
    (
        "sigmoid_binary_cross_entropy",
        optax.sigmoid_binary_cross_entropy,
        functools.partial(F.binary_cross_entropy_with_logits, **each),
        normal,
        _targets,
    ),
    (
        "binary_cross_entropy",
        lambda p, t: -t * jnp.log(p) - (1 - t) * jnp.log(1 - p),
        functools.partial(F.binary_cross_entropy, **each),
        _probabilities,
        _targets,
    ),
    ("mse", optax.squared_error, functools.partial(F.mse_loss, **each), normal, _targets),
    ("smooth_l1", optax.huber_loss, functools.partial(F.smooth_l1_loss, **each), normal, _targets),
]


def _values(loss):
    return lambda *args, **options: jax.tree.leaves(loss(*args, **options))[0]


def mean_of(ours, plain, pytorch, targets) -> Loss:
    return Loss(ours, lambda *a: plain(*a).mean(), lambda *a: pytorch(*a).mean(), targets)


def _head(rows: int, features: int, classes: int) -> list:
    return [(rows, features), normal(features, classes, scale=0.05), integers(classes, rows)]


def works() -> Iterator[Work]:
    for name, *peers, predictions, targets in TABLE:
        loss = getattr(cx.losses, name)
        small, large = ([predictions(*shape), targets(*shape)] for shape in (SMALL, LARGE))
        yield from sized(name, _values(loss), *peers, small, large)
        for (x, y), through in ((small, "fit"), (large, "step")):
            same = [lambda x: x] * 2
            yield Work(name, L.Identity(), *same, [x], "", [through], loss=mean_of(loss, *peers, y))

    name, ours = "softmax_cross_entropy", _values(cx.losses.softmax_cross_entropy)
    widened = (
        lambda x, y: from_logits(x.astype(jnp.float32), y),
        lambda x, y: torch_from_logits(x.float(), y),
    )
    yield Work(name, ours, *widened, [LARGE, _labels(*LARGE)]).in_bfloat16()
    yield Work(name, ours, *widened, [(200003, 3), _labels(200003, 3)])
    yield Work(
        name, ours, optax.softmax_cross_entropy, torch_from_logits, [LARGE, _targets(*LARGE)]
    )
    yield Work(
        name,
        functools.partial(ours, label_smoothing=0.1),
        lambda x, y: optax.softmax_cross_entropy(
            x, optax.smooth_labels(jax.nn.one_hot(y, x.shape[-1]), 0.1)
        ),
        functools.partial(torch_from_logits, label_smoothing=0.1),
        [LARGE, _labels(*LARGE)],
        "smoothed",
    )
    yield from sized(
        "accuracy",
        _values(cx.metrics.accuracy),
        lambda x, y: (x.argmax(-1) == y).astype(jnp.float32),
        lambda x, y: (x.argmax(-1) == y).to(torch.float32),
        *([shape, _labels(*shape)] for shape in (SMALL, LARGE)),
        through=["jit"],
    )
    yield from sized(
        "linear_cross_entropy",
        ops.linear_cross_entropy,
        lambda x, kernel, y: widened[0](x @ kernel, y),
        lambda x, kernel, y: widened[1](x @ kernel, y),
        _head(37, 100, 1000),
        _head(701, 200, 12007),
        bfloat16=True,
        orders={1: (1, 0)},
    )
