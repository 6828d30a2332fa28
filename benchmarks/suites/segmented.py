"""Segmented matmul and a whole mixture-of-experts layer, forward and backward.

On a CPU the work is float32. On a GPU it is bfloat16, and the Hopper kernel is a contender.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.nn.functional import grouped_mm, silu

import ccvjax as cx
from benchmarks.harness import OURS, Case, lazy
from ccvjax import layers as L
from ccvjax import ops

ON_GPU = jax.default_backend() == "gpu"
DTYPE, TOLERANCE = (jnp.bfloat16, 3e-2) if ON_GPU else (jnp.float32, 1e-3)

# rows, inputs, features, experts
CPU_PRODUCTS = [
    (2048, 256, 512, 16),
    (4096, 512, 512, 16),
    (4096, 512, 1024, 32),
    (8192, 256, 512, 64),
    (1000, 300, 500, 24),
]
GPU_PRODUCTS = [(32768, 2048, 1024, 64), (65536, 2048, 768, 128), (65536, 1024, 512, 256)]
# tokens, width, hidden, experts, top_k
CPU_LAYERS = [(2048, 256, 256, 16, 2), (1024, 512, 256, 64, 8)]
GPU_LAYERS = [(8192, 2048, 768, 128, 8), (8192, 4096, 14336, 8, 2)]

Run = Callable[[], Any]


def cases() -> Iterator[Case]:
    if ON_GPU:
        yield product_case(8192, 4096, 14336, 8, backward=False)
    for sizes in GPU_PRODUCTS if ON_GPU else CPU_PRODUCTS:
        yield product_case(*sizes)
    for sizes in GPU_LAYERS if ON_GPU else CPU_LAYERS:
        yield layer_case(*sizes)


def product_case(
    rows: int, inputs: int, features: int, experts: int, backward: bool = True
) -> Case:
    random = np.random.default_rng(0)
    counts = random.multinomial(rows, random.dirichlet(np.ones(experts))).astype(np.int32)
    shapes = (rows, inputs), (experts, inputs, features), (rows, features)
    arrays = functools.cache(lambda: [random.standard_normal(s, np.float32) for s in shapes])

    def in_jax(product: Callable[..., Any], backend: str | None = None) -> Run:
        return jax_pass(product, arrays(), [jnp.asarray(counts)], backward, backend)

    def loop(x: Any, kernels: Any) -> Any:
        return torch.cat(list(map(torch.mm, x.split(counts.tolist()), kernels)))

    def grouped() -> Run:
        ends = torch.tensor(counts.cumsum(), dtype=torch.int32, device="cuda")
        return torch_pass(functools.partial(grouped_mm, offs=ends), arrays(), backward)

    builders = {
        OURS: lambda: in_jax(ops.segmented_matmul),
        "torch loop": lambda: torch_pass(loop, arrays(), backward),
        "torch loop, separate kernels": lambda: torch_pass(loop, arrays(), backward, split=True),
    }
    if ON_GPU:
        builders["Hopper kernel"] = lambda: in_jax(ops.segmented_matmul, "pallas")
        builders["grouped_mm"] = grouped
    builders["ragged_dot"] = lambda: in_jax(lax.ragged_dot)
    name = f"segmented {rows}x{inputs}x{features}, {experts} experts"
    return lazy_case(name if backward else f"{name}, forward", builders)


def layer_case(tokens: int, width: int, hidden: int, experts: int, top_k: int) -> Case:
    @functools.cache
    def arrays() -> list[np.ndarray]:
        random = np.random.default_rng(0)
        widening = (experts, width, hidden)
        shapes = (width, experts), widening, widening, (experts, hidden, width)
        x, g = random.standard_normal((2, tokens, width), np.float32)
        return [x, *(random.standard_normal(s, np.float32) / s[-2] ** 0.5 for s in shapes), g]

    def ours(x: Any, *weights: Any) -> Any:
        names = "router", "gate_kernel", "up_kernel", "down_kernel"
        layer = L.MixtureOfExperts(experts, hidden, top_k, balance_weight=0)
        return layer.apply({"params": dict(zip(names, weights, strict=True))}, x)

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
        if ON_GPU:
            product = functools.partial(grouped_mm, offs=counts.cumsum(0).int())
            y = product(silu(product(rows, gate)) * product(rows, up), down)
        else:
            parts = zip(rows.split(counts.tolist()), gate, up, down, strict=True)
            y = torch.cat([(silu(r @ g) * (r @ u)) @ d for r, g, u, d in parts])
        y = y * weights.ravel()[order, None].to(y.dtype)
        return torch.zeros_like(x).index_add(0, order // top_k, y)

    builders = {
        OURS: lambda: jax_pass(ours, arrays()),
        "grouped_mm" if ON_GPU else "torch loop, separate kernels": lambda: torch_pass(
            in_torch, arrays(), split=not ON_GPU
        ),
    }
    if ON_GPU:
        builders["Hopper kernel"] = lambda: jax_pass(ours, arrays(), backend="pallas")
    elif experts <= 16:
        # With more experts its dense products take seconds and gigabytes.
        builders["ragged_dot"] = lambda: jax_pass(ragged, arrays())
    name = f"mixture {tokens} tokens, {width}x{hidden}, top {top_k} of {experts}"
    return lazy_case(name, builders)


def lazy_case(name: str, builders: dict[str, Callable[[], Run]]) -> Case:
    return Case(name, {peer: lazy(build) for peer, build in builders.items()}, TOLERANCE)


def jax_pass(
    f: Callable[..., Any],
    arrays: list[np.ndarray],
    integers: Any = (),
    backward: bool = True,
    backend: str | None = None,
) -> Run:
    """`f` and its gradients. The last of `arrays` is the cotangent."""

    def run(inputs: list[Any], g: Any, integers: Any) -> Any:
        y, pull_back = jax.vjp(lambda *inputs: f(*inputs, *integers), *inputs)
        return (y, pull_back(g)) if backward else y

    *inputs, g = (jnp.asarray(array, DTYPE) for array in arrays)
    with cx.backend(backend):
        compiled = jax.jit(run).lower(inputs, g, integers).compile()
    return lambda: compiled(inputs, g, integers)


def torch_pass(
    f: Callable[..., Any], arrays: list[np.ndarray], backward: bool = True, split: bool = False
) -> Run:
    """As `jax_pass`. `split` gives each expert its own tensors, so no gradient is stacked."""
    options = {"device": "cuda", "dtype": torch.bfloat16} if ON_GPU else {}
    tensor = functools.partial(torch.tensor, requires_grad=backward, **options)
    inputs = [list(map(tensor, a)) if split and a.ndim == 3 else tensor(a) for a in arrays[:-1]]
    leaves, structure = jax.tree.flatten(inputs)
    g, first = torch.tensor(arrays[-1], **options), True

    def run() -> Any:
        nonlocal first
        y = f(*inputs)
        gradients = torch.autograd.grad(y, leaves, g) if backward else []
        if first and backward:
            # Only the call that is compared pays for stacking.
            first, parts = False, structure.unflatten(gradients)
            gradients = [torch.stack(p) if isinstance(p, list) else p for p in parts]
        return y, gradients

    return run
