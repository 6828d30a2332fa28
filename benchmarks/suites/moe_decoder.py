"""One training step of a Qwen3-MoE decoder, from the same checkpoint in each library."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from benchmarks import peers
from benchmarks.harness import OURS, Case, lazy, on_gpu
from ccvjax import models

HEAD = 64


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    experts: int
    hidden: int
    top_k: int
    vocabulary: int
    batch: int
    length: int

    def __str__(self) -> str:
        return (
            f"{self.layers} x {self.width}, {self.top_k} of {self.experts} experts of {self.hidden}"
            f", vocabulary {self.vocabulary}, {self.batch} x {self.length} tokens"
        )

    def data(self) -> np.ndarray:
        shape = (2, self.batch, self.length)
        return np.random.default_rng(0).integers(0, self.vocabulary, shape, np.int32)

    def original(self, experts_implementation: str = "eager") -> Any:
        config = transformers.Qwen3MoeConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.width // HEAD,
            num_key_value_heads=self.width // HEAD // 2,
            num_experts=self.experts,
            moe_intermediate_size=self.hidden,
            num_experts_per_tok=self.top_k,
            norm_topk_prob=True,
            use_cache=False,
            experts_implementation=experts_implementation,
        )
        torch.manual_seed(0)
        return transformers.Qwen3MoeForCausalLM(config)

    def loaded(self) -> tuple[Any, Any]:
        with tempfile.TemporaryDirectory() as folder:
            self.original().save_pretrained(folder)
            return models.from_pretrained(folder)


SIZES = [
    Size(2, 256, 32, 128, 4, 8000, 2, 512),
    Size(4, 256, 16, 256, 2, 16000, 1, 1024),
    Size(2, 384, 64, 96, 8, 4000, 4, 250),
]


class FlaxScope(nn.Module):
    """Names a part, so that the parameters have the paths that ours have."""

    function: Callable[..., Any]

    @nn.compact
    def __call__(self, x):
        return self.function(x)


class FlaxExperts(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, x):
        count, width, hidden, top_k = (
            getattr(self.size, name) for name in ("experts", "width", "hidden", "top_k")
        )
        init, tokens = nn.initializers.zeros, x.reshape(-1, width)
        shares = nn.softmax(tokens @ self.param("router", init, (width, count)))
        weights, chosen = jax.lax.top_k(shares, top_k)
        order, counts = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=count)

        def product(rows, name, features):
            kernels = self.param(f"{name}_kernel", init, (count, rows.shape[1], features))
            return jax.lax.ragged_dot(rows, kernels, counts)

        rows = tokens[order // top_k]
        rows = nn.silu(product(rows, "gate", hidden)) * product(rows, "up", hidden)
        rows = product(rows, "down", width)[jnp.argsort(order)].reshape(-1, top_k, width)
        return jnp.einsum("tk,tkw->tw", weights / weights.sum(1, keepdims=True), rows).reshape(
            x.shape
        )


def flax_attention(x):
    angles = np.arange(x.shape[1])[:, None, None] * 1e4 ** -np.linspace(0, 1, HEAD // 2, False)

    def heads(name, features):
        return nn.Dense(features, use_bias=False, name=name)(x).reshape(*x.shape[:2], -1, HEAD)

    def rotated(name, features):
        a, b = jnp.split(nn.RMSNorm(name=f"{name}_norm")(heads(name, features)), 2, -1)
        cos, sin = np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1, x.dtype)

    width = x.shape[-1]
    q, k, v = rotated("query", width), rotated("key", width // 2), heads("value", width // 2)
    y = jax.nn.dot_product_attention(
        q, k, v, is_causal=True, implementation="cudnn" if on_gpu() else None
    )
    return nn.Dense(width, use_bias=False, name="output")(y.reshape(x.shape))


def flax_decoder(size: Size, ids):
    def block(x):
        x += FlaxScope(flax_attention, name="attention")(nn.RMSNorm(name="norm1")(x))
        return x + FlaxExperts(size, name="experts")(nn.RMSNorm(name="norm2")(x))

    def blocks(x):
        for index in range(size.layers):
            x = FlaxScope(block, name=str(index))(x)
        return x

    x = FlaxScope(blocks, name="blocks")(
        nn.Embed(size.vocabulary, size.width, name="embedding")(ids)
    )
    return nn.Dense(size.vocabulary, use_bias=False, name="head")(nn.RMSNorm(name="norm")(x))


def our_step(size: Size, **options: Any) -> Callable[[], Any]:
    (model, variables), (x, y) = size.loaded(), size.data()
    program = peers.compile_ours(model, x, **options)
    return peers.our_step(program, program.init(jax.random.key(0), variables), x, y)


def flax_step(size: Size) -> Callable[[], Any]:
    model = FlaxScope(functools.partial(flax_decoder, size))
    return peers.flax_step(model, size.loaded()[1], *size.data())


def transformers_step(size: Size, experts_implementation: str) -> Callable[[], Any]:
    model = size.original(experts_implementation)
    model.register_forward_hook(lambda _, inputs, outputs: outputs.logits)
    return peers.torch_step(model, *torch.tensor(size.data()).long())


def cases() -> Iterator[Case]:
    builders = {
        OURS: our_step,
        "flax": flax_step,
        "transformers": functools.partial(transformers_step, experts_implementation="grouped_mm"),
        "with its loop": functools.partial(transformers_step, experts_implementation="eager"),
    }
    for size in SIZES:
        steps = {name: lazy(functools.partial(build, size)) for name, build in builders.items()}
        yield Case(f"MoE decoder {size}", steps, tolerance=1e-5)
