"""Segmented matmul and a whole mixture-of-experts layer, forward and backward, on a CPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.nn.functional import silu

from benchmarks.harness import OURS, Case, lazy
from ccvjax import layers as L
from ccvjax import ops

# rows, inputs, features, experts
PRODUCTS = [
    (2048, 256, 512, 16),
    (4096, 512, 512, 16),
    (4096, 512, 1024, 32),
    (8192, 256, 512, 64),
    (1000, 300, 500, 24),
]
# tokens, width, hidden, experts, top_k
LAYERS = [(2048, 256, 256, 16, 2), (1024, 512, 256, 64, 8)]

Run = Callable[[], Any]


def cases() -> Iterator[Case]:
    yield from (product_case(*sizes) for sizes in PRODUCTS)
    yield from (layer_case(*sizes) for sizes in LAYERS)


def product_case(rows: int, inputs: int, features: int, experts: int) -> Case:
    random, counts = np.random.default_rng(1), uneven_counts(rows, experts)
    shapes = (rows, inputs), (experts, inputs, features), (rows, features)
    arrays = functools.cache(lambda: [random.standard_normal(s, np.float32) for s in shapes])

    def loop(x: Any, kernels: Any) -> Any:
        return torch.cat(list(map(torch.mm, x.split(counts.tolist()), kernels)))

    builders = {
        OURS: lambda: jax_pass(ops.segmented_matmul, arrays(), [counts]),
        "torch loop": lambda: torch_pass(loop, arrays()),
        "torch loop, separate kernels": lambda: torch_pass(loop, arrays(), split=True),
        "ragged_dot": lambda: jax_pass(lax.ragged_dot, arrays(), [counts]),
    }
    return lazy_case(f"segmented {rows}x{inputs}x{features}, {experts} experts", builders)


def layer_case(tokens: int, width: int, hidden: int, experts: int, top_k: int) -> Case:
    @functools.cache
    def arrays() -> list[np.ndarray]:
        random = np.random.default_rng(0)
        widening = (experts, width, hidden)
        shapes = (width, experts), widening, widening, (experts, hidden, width)
        x, g = random.standard_normal((2, tokens, width), np.float32)
        return [x, *(random.standard_normal(s, np.float32) / s[-2] ** 0.5 for s in shapes), g]

    def ragged(x: Any, router: Any, gate: Any, up: Any, down: Any) -> Any:
        logits = x.astype(jnp.float32) @ router.astype(jnp.float32)
        weights, chosen = lax.top_k(jax.nn.softmax(logits), top_k)
        order, counts = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=experts)
        product = functools.partial(lax.ragged_dot, group_sizes=counts)
        rows = x[order // top_k]
        y = product(jax.nn.silu(product(rows, gate)) * product(rows, up), down)
        y = y[jnp.argsort(order)].reshape(tokens, top_k, width)
        return (y * weights[..., None]).sum(1).astype(x.dtype)

    def in_torch(x: Any, router: Any, gate: Any, up: Any, down: Any) -> Any:
        weights, chosen = (x.float() @ router.float()).softmax(-1).topk(top_k)
        order, counts = chosen.ravel().argsort(), chosen.ravel().bincount(minlength=experts)
        rows = x.index_select(0, order // top_k)
        parts = zip(rows.split(counts.tolist()), gate, up, down, strict=True)
        y = torch.cat([(silu(r @ g) * (r @ u)) @ d for r, g, u, d in parts])
        y = y * weights.ravel()[order, None].to(y.dtype)
        return torch.zeros_like(x).index_add(0, order // top_k, y)

    builders = {
        OURS: lambda: jax_pass(functools.partial(our_mixture, top_k), arrays()),
        "torch loop, separate kernels": lambda: torch_pass(in_torch, arrays(), split=True),
    }
    if experts <= 16:
        # With more experts its dense products take seconds and gigabytes.
        builders["ragged_dot"] = lambda: jax_pass(ragged, arrays())
    name = f"mixture {tokens} tokens, {width}x{hidden}, top {top_k} of {experts}"
    return lazy_case(name, builders)


def our_mixture(top_k: int, x: Any, *weights: Any) -> Any:
    experts, hidden, _ = weights[-1].shape
    names = "router", "gate_kernel", "up_kernel", "down_kernel"
    layer = L.MixtureOfExperts(experts, hidden, top_k, balance_weight=0)
    return layer.apply({"params": dict(zip(names, weights, strict=True))}, x)


def uneven_counts(rows: int, experts: int) -> np.ndarray:
    """Every division of the rows among the experts is about as likely."""
    random = np.random.default_rng(0)
    return random.multinomial(rows, random.dirichlet(np.ones(experts))).astype(np.int32)


def lazy_case(name: str, builders: dict[str, Callable[[], Run]]) -> Case:
    return Case(name, {peer: lazy(build) for peer, build in builders.items()})


def jax_pass(
    f: Callable[..., Any], arrays: Sequence[Any], integers: Any = (), backward: bool = True
) -> Run:
    """`f` and its gradients. The last of `arrays` is the cotangent."""

    @jax.jit
    def run(inputs: list[Any], g: Any, integers: Any) -> Any:
        y, pull_back = jax.vjp(lambda *inputs: f(*inputs, *integers), *inputs)
        return (y, pull_back(g)) if backward else y

    (*inputs, g), integers = jax.device_put((arrays, integers))
    return lambda: run(inputs, g, integers)


def torch_pass(f: Callable[..., Any], arrays: list[np.ndarray], split: bool = False) -> Run:
    """As `jax_pass`. `split` gives each expert its own tensors, so no gradient is stacked."""
    tensor = functools.partial(torch.tensor, requires_grad=True)
    inputs = [list(map(tensor, a)) if split and a.ndim == 3 else tensor(a) for a in arrays[:-1]]
    leaves, structure = jax.tree.flatten(inputs)
    g, first = torch.tensor(arrays[-1]), True

    def run() -> Any:
        nonlocal first
        y = f(*inputs)
        gradients = torch.autograd.grad(y, leaves, g)
        if first:
            # Only the call that is compared pays for stacking.
            first, parts = False, structure.unflatten(gradients)
            gradients = [torch.stack(p) if isinstance(p, list) else p for p in parts]
        return y, gradients

    return run
