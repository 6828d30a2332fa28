"""Segmented matmul, a mixture-of-experts layer and a decoder's training step, in bfloat16."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.nn.functional import grouped_mm, silu

import ccvjax as cx
from benchmarks import peers
from benchmarks.harness import OURS, Case, lazy
from benchmarks.suites import moe_decoder
from benchmarks.suites.segmented import Run, jax_pass, our_mixture, uneven_counts
from ccvjax import ops

# rows, inputs, features, experts
PRODUCTS = [(32768, 2048, 1024, 64), (65536, 2048, 768, 128), (65536, 1024, 512, 256)]
# tokens, width, hidden, experts, top_k
LAYERS = [(8192, 2048, 768, 128, 8), (16384, 2048, 1024, 64, 8), (16384, 2048, 7168, 8, 2)]
DECODER = moe_decoder.Size(4, 1024, 32, 512, 4, 32000, 8, 1024)
TOLERANCE = 3e-2


def cases() -> Iterator[Case]:
    yield product_case(8192, 4096, 14336, 8, backward=False)
    yield from (product_case(*sizes) for sizes in PRODUCTS)
    yield from (layer_case(*sizes) for sizes in LAYERS)
    yield decoder_case(DECODER)


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def on_kernels(build: Callable[[], Run]) -> Run:
    """The segmented kernels run only when asked for."""
    built = lazy(build)

    def run() -> Any:
        with cx.backend("pallas"):
            return built()

    return run


def product_case(
    rows: int, inputs: int, features: int, experts: int, backward: bool = True
) -> Case:
    counts = uneven_counts(rows, experts)
    shapes = (rows, inputs), (experts, inputs, features), (rows, features)
    arrays = functools.cache(lambda: [normal(*numbered) for numbered in enumerate(shapes)])

    def in_jax(product: Callable[..., Any]) -> Run:
        return jax_pass(product, arrays(), [jnp.asarray(counts)], backward)

    def in_torch() -> Run:
        ends = torch.from_dlpack(jnp.asarray(counts).cumsum())
        return torch_pass(functools.partial(grouped_mm, offs=ends), arrays(), backward)

    def in_tokamax() -> Run:
        import tokamax

        return in_jax(tokamax.ragged_dot)

    name = f"segmented {rows}x{inputs}x{features}, {experts} experts"
    contenders = {
        OURS: on_kernels(lambda: in_jax(ops.segmented_matmul)),
        "grouped_mm": lazy(in_torch),
        "tokamax": lazy(in_tokamax),
    }
    return Case(
        name if backward else f"{name}, forward",
        contenders,
        TOLERANCE,
        flops=(6 if backward else 2) * rows * inputs * features,
        # Its gradient of the kernels differs from PyTorch's by 9% or more of the largest value.
        unchecked=[("tokamax", 2)],
    )


def layer_case(tokens: int, width: int, hidden: int, experts: int, top_k: int) -> Case:
    @functools.cache
    def arrays() -> list[jax.Array]:
        widening = (experts, width, hidden)
        shapes = (width, experts), widening, widening, (experts, hidden, width)
        weights = [normal(seed, shape, shape[-2] ** -0.5) for seed, shape in enumerate(shapes)]
        x = _clear_choices(normal(4, (tokens + tokens // 8, width)), weights[0], top_k, tokens)
        return [x, *weights, normal(5, x.shape)]

    def in_torch(prepare: Callable[..., Any]) -> Run:
        x, router, gate, up, down, g = arrays()
        inputs = x, router, jnp.concatenate([gate, up], -1), down, g
        passes = torch_pass(prepare(functools.partial(torch_mixture, top_k)), inputs)

        def run() -> Any:
            y, (*first, to_gate_and_up, to_down) = passes()
            return y, *first, *to_gate_and_up.chunk(2, -1), to_down

        return run

    contenders = {
        OURS: on_kernels(lambda: jax_pass(functools.partial(our_mixture, top_k), arrays())),
        "grouped_mm": lazy(lambda: in_torch(lambda f: f)),
        "under torch.compile": lazy(lambda: in_torch(torch.compile(dynamic=False))),
    }
    name = f"mixture {tokens} tokens, {width}x{hidden}, top {top_k} of {experts}"
    return Case(name, contenders, TOLERANCE, flops=18 * tokens * top_k * width * hidden)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _clear_choices(x: jax.Array, router: jax.Array, top_k: int, tokens: int) -> jax.Array:
    """The tokens that are furthest from a tie, so that rounding cannot change their experts."""
    best = lax.top_k(jnp.matmul(x, router, preferred_element_type=jnp.float32), top_k + 1)[0]
    return x[jnp.argsort(best[:, -1] - best[:, -2])[:tokens]]


def torch_mixture(
    top_k: int, x: Any, router: Any, gate_and_up: Any, down: Any, renormalize: bool = False
) -> Any:
    """Sorts, gathers and multiplies without ever waiting for the device."""
    weights, chosen = (x.float() @ router.float()).softmax(-1).topk(top_k)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    sorted_experts, order = chosen.ravel().sort()
    experts = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(sorted_experts, experts, right=True, out_int32=True)
    gate, up = grouped_mm(x.index_select(0, order // top_k), gate_and_up, offs=ends).chunk(2, -1)
    y = grouped_mm(silu(gate) * up * weights.ravel()[order, None].to(x.dtype), down, offs=ends)
    return torch.zeros_like(x).index_add(0, order // top_k, y)


def decoder_case(size: moe_decoder.Size) -> Case:
    """A training step with float32 weights, of the CPU suite's Qwen3-MoE."""

    def in_flax() -> Run:
        narrow = functools.partial(jax.tree.map, lambda x: x.astype(jnp.bfloat16))
        scope = nn.map_variables(moe_decoder.FlaxScope, "params", narrow)
        model = scope(functools.partial(moe_decoder.flax_decoder, size))
        return peers.flax_step(model, size.loaded()[1], *size.data())

    def mix(block: Any, x: Any) -> Any:
        # Under autocast, the model's own experts would stay in float32.
        widening, down = (
            k.bfloat16().mT for k in (block.experts.gate_up_proj, block.experts.down_proj)
        )
        tokens = x.flatten(0, 1).bfloat16()
        return torch_mixture(size.top_k, tokens, block.gate.weight.T, widening, down, True).view_as(
            x
        )

    def in_torch() -> Run:
        model = size.original()
        for layer in model.model.layers:
            layer.mlp.forward = types.MethodType(mix, layer.mlp)
        model.register_forward_hook(lambda _, inputs, outputs: outputs.logits)
        x, y = torch.tensor(size.data()).long()
        return peers.torch_step(model, x, y, compiled=True, dtype=torch.bfloat16)

    contenders = {
        OURS: on_kernels(lambda: moe_decoder.our_step(size, dtype=jnp.bfloat16)),
        "torch.compile": lazy(in_torch),
        "flax": lazy(in_flax),
    }
    return Case(f"MoE decoder {size}", contenders, 2e-3)


def torch_pass(f: Callable[..., Any], arrays: Sequence[Any], backward: bool = True) -> Run:
    """As `jax_pass`, on the same memory."""
    *inputs, g = map(torch.from_dlpack, jax.block_until_ready(arrays))
    inputs = [x.requires_grad_(backward) for x in inputs]

    def run() -> Any:
        y = f(*inputs)
        return y, torch.autograd.grad(y, inputs, g) if backward else []

    return run
