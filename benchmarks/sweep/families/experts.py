"""Segmented products and the mixture of experts."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

from benchmarks.sweep.work import LARGE, SMALL, Drawn, Work, normal
from ccvjax import layers as L
from ccvjax import ops


def _torch_product(x, kernels, counts):
    return torch.cat(list(map(torch.mm, x.split(counts.tolist()), kernels)))


def _gated(product, silu):
    return lambda x, gate, up, counts: silu(product(x, gate, counts)) * product(x, up, counts)


PRODUCTS = lax.ragged_dot, _torch_product
GATED = _gated(lax.ragged_dot, jax.nn.silu), _gated(_torch_product, F.silu)


def _segmented(rows: int, inputs: int, features: int, experts: int, through) -> Iterator[Work]:
    x, kernels = (rows, inputs), normal(experts, inputs, features, scale=inputs**-0.5)
    counts = Drawn(
        (experts,), lambda r, _: np.int32(r.multinomial(rows, r.dirichlet([1] * experts)))
    )
    work = Work("segmented_matmul", ops.segmented_matmul, *PRODUCTS, [x, kernels, counts])
    yield work
    if through is LARGE:
        yield work.in_bfloat16()
    yield Work("segmented_swiglu", ops.segmented_swiglu, *GATED, [x, kernels, kernels, counts])

    rest = [x, Drawn((experts,), lambda *_: np.arange(experts, dtype=np.int32)), counts]
    rest = rest, f"to {features}", through
    peers = (lambda x, _, counts, kernel, f=f: f(x, kernel, counts) for f in PRODUCTS)
    yield Work("SegmentedDense", L.SegmentedDense(experts, features, False), *peers, *rest)
    peers = (
        lambda x, _, counts, gate_kernel, up_kernel, f=f: f(x, gate_kernel, up_kernel, counts)
        for f in GATED
    )
    yield Work("SegmentedSwiGLU", L.SegmentedSwiGLU(experts, features), *peers, *rest)


def _plain_mixture(x, router, gate_kernel, up_kernel, down_kernel, top_k):
    weights, chosen = lax.top_k(jax.nn.softmax(x @ router), top_k)
    order, counts = chosen.ravel().argsort(), jnp.bincount(chosen.ravel(), length=len(up_kernel))
    hidden = GATED[0](x[order // top_k], gate_kernel, up_kernel, counts)
    y = lax.ragged_dot(hidden, down_kernel, counts)[order.argsort()]
    return (y.reshape(*weights.shape, -1) * weights[..., None]).sum(1)


def _torch_mixture(x, router, gate_kernel, up_kernel, down_kernel, top_k):
    weights, chosen = (x @ router).softmax(-1).topk(top_k)
    order, counts = chosen.ravel().argsort(), chosen.ravel().bincount(minlength=len(up_kernel))
    rows = x.index_select(0, order // top_k).split(counts.tolist())
    parts = zip(rows, gate_kernel, up_kernel, down_kernel, strict=True)
    y = torch.cat([(F.silu(r @ gate) * (r @ up)) @ down for r, gate, up, down in parts])
    return torch.zeros_like(x).index_add(0, order // top_k, y * weights.ravel()[order, None])


def _mixture(tokens: int, width: int, hidden: int, experts: int, top_k: int, through) -> Work:
    return Work(
        "MixtureOfExperts",
        L.MixtureOfExperts(experts, hidden, top_k, balance_weight=0),
        *(functools.partial(f, top_k=top_k) for f in (_plain_mixture, _torch_mixture)),
        [(tokens, width)],
        f"top {top_k} of {experts} with {hidden}",
        through,
    )


def works() -> Iterator[Work]:
    yield from _segmented(37, 100, 72, 5, SMALL)
    yield from _segmented(1501, 200, 300, 12, LARGE)
    yield _mixture(1, 200, 120, 6, 2, SMALL)
    yield _mixture(601, 200, 150, 12, 3, LARGE)
