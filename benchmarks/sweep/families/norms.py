"""Norms. The plain forms are Flax's, which take the variance from the squares in one pass."""

import functools
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.sweep.families.images import peers, with_twin
from benchmarks.sweep.work import APPLY, JIT, LARGE, SMALL, Function, Work, sized
from ccvjax import layers as L
from ccvjax import ops

EPSILON = 1e-5


def _flax(module: nn.Module) -> Function:
    def run(x: Any, scale: Any, bias: Any = None, **statistics: Any) -> Any:
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": statistics}
        return module.clone(epsilon=EPSILON).apply(variables, x, mutable="batch_stats")[0]

    return run


def _layer(x: Any, scale: Any, bias: Any) -> Any:
    return F.layer_norm(x, scale.shape, scale, bias, EPSILON)


def _rms(x: Any, scale: Any) -> Any:
    return F.rms_norm(x, scale.shape, scale, EPSILON)


def _rows() -> Iterator[Work]:
    plain_rms = _flax(nn.RMSNorm())
    norms = [
        ("LayerNorm", "layer_norm", 2, _flax(nn.LayerNorm()), _layer),
        ("RMSNorm", "rms_norm", 1, plain_rms, _rms),
    ]
    for layer, op, vectors, *both in norms:
        # PyTorch sums the gradients of bfloat16 parameters in bfloat16, so the rows are few.
        small, large = [(1, 7, 50)], [(3, 133, 5000)]
        yield from sized(layer, getattr(L, layer)(), *both, small, large, bfloat16=True)
        small, large = [(1, 301), *[(301,)] * vectors], [(70001, 24), *[(24,)] * vectors]
        yield from sized(op, getattr(ops, op), *both, small, large)

    yield from sized(
        "RMSNormGated",
        L.RMSNormGated(),
        lambda x, gate, scale: plain_rms(x, scale) * jax.nn.silu(gate),
        lambda x, gate, scale: _rms(x, scale) * F.silu(gate),
        [(1, 7, 50)] * 2,
        [(5, 333, 1000)] * 2,
    )

    def rotated(x: Any, rotation: Any, scale: Any) -> Any:
        (a, b), (c, d) = ((y[..., ::2], y[..., 1::2]) for y in (plain_rms(x, scale), rotation))
        return jnp.stack([a * c - b * d, a * d + b * c], -1).reshape(x.shape)

    def rotated_in_torch(x: Any, rotation: Any, scale: Any) -> Any:
        a, b = (torch.view_as_complex(y.unflatten(-1, (-1, 2))) for y in (_rms(x, scale), rotation))
        return torch.view_as_real(a * b).flatten(-2)

    small, large = [(1, 7, 50)] * 2, [(5, 333, 11, 96), (333, 1, 96)]
    yield from sized("RMSNormCmul", L.RMSNormCmul(), rotated, rotated_in_torch, small, large)


def _group(
    shape: tuple[int, ...], groups: int, through: tuple[str, ...] = APPLY, format: str = "NHWC"
) -> Work:
    both = peers(
        _flax(nn.GroupNorm(groups)),
        lambda x, scale, bias: F.group_norm(x, groups, scale, bias),
        format,
    )
    note = f"groups={groups}" + f" format={format}" * (format == "NCHW")
    if through == JIT:
        ours = functools.partial(ops.group_norm, groups=groups)
        return Work("group_norm", ours, *both, [shape, shape[-1:], shape[-1:]], note)
    return Work("GroupNorm", L.GroupNorm(groups, format=format), *both, [shape], note, through)


def _batch(
    shape: tuple[int, ...], train: bool, through: tuple[str, ...] = APPLY, format: str = "NHWC"
) -> Work:
    def pytorch(x: Any, scale: Any, bias: Any, mean: Any = None, var: Any = None) -> Any:
        return F.batch_norm(x, *([None] * 2 if train else [mean, var]), scale, bias, train)

    both = peers(_flax(nn.BatchNorm(not train)), pytorch, format)
    if through == JIT:
        inputs = [shape, shape[-1:], shape[-1:]]
        return Work("batch_norm", lambda *args: ops.batch_norm(*args)[0], *both, inputs)
    note = ("training" if train else "test") + f" format={format}" * (format == "NCHW")
    return Work("BatchNorm", L.BatchNorm(format=format), *both, [shape], note, through, train=train)


def works() -> Iterator[Work]:
    yield from _rows()
    yield _group((1, 7, 9, 12), 3, SMALL)
    yield from with_twin(_group((9, 59, 59, 72), 9, LARGE))
    yield _group((1, 11, 31, 31, 200), 25)
    yield _group((9, 199, 199, 3), 1)
    yield _group((9, 72, 59, 59), 9, format="NCHW")
    yield _group((1, 29, 6), 2, JIT)
    yield _group((7, 301, 1000), 10, JIT)
    yield _batch((3, 7, 9, 12), True, (*APPLY, "fit"))
    yield _batch((1, 7, 9, 12), False, ("apply", "predict"))
    yield from with_twin(_batch((9, 59, 59, 72), True, LARGE))
    yield _batch((9, 59, 59, 72), False)
    yield _batch((9, 199, 199, 3), True)
    yield _batch((9, 72, 59, 59), True, format="NCHW")
    yield _batch((5, 7), True, JIT)
    yield _batch((7, 301, 1000), True, JIT)
