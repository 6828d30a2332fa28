"""A decoder and a residual network, in ccvjax and in its peers, with the same parameter paths."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch

import ccvjax as cx
from benchmarks import peers
from ccvjax import layers as L

HEAD = 64


@dataclasses.dataclass(frozen=True)
class Decoder:
    layers: int
    width: int
    vocabulary: int
    batch: int
    length: int = 1024

    def __str__(self) -> str:
        return (
            f"decoder {self.layers} x {self.width}, vocabulary {self.vocabulary}, "
            f"{self.batch} x {self.length} tokens"
        )

    def data(self) -> np.ndarray:
        shape = (2, self.batch, self.length)
        return np.random.default_rng(0).integers(0, self.vocabulary, shape, np.int32)

    def block(self, name: str) -> cx.Model:
        x = cx.Input()
        normed = L.LayerNorm()(x)
        q, k, v = (L.Dense(self.width)(normed).pipe(_heads) for _ in range(3))
        attended = L.Attention(causal=True)(q, k, v).pipe(jax.lax.collapse, 2)
        y = x + L.Dense(self.width)(attended)
        hidden = L.GELU()(L.Dense(4 * self.width)(L.LayerNorm()(y)))
        return cx.Model(x, y + L.Dense(self.width)(hidden), name=name)

    def ours(self, repeat: bool = False) -> cx.Sequential:
        blocks: list[Any] = [self.block(f"block{index}") for index in range(self.layers)]
        if repeat:
            blocks = [L.Repeat(self.block("block"), self.layers)]
        embedding = L.Embedding(self.vocabulary, self.width, name="embed")
        return cx.Sequential([embedding, *blocks, L.LayerNorm(), L.Dense(self.vocabulary)])

    def flax(self) -> nn.Module:
        return _FlaxDecoder(self)

    def torch(self, params: Any) -> torch.nn.Module:
        return torch.nn.Sequential(
            torch.nn.Embedding.from_pretrained(
                torch.tensor(np.array(params["embed"]["embedding"])), freeze=False
            ),
            *(_TorchBlock(params[f"block{index}"], self.width) for index in range(self.layers)),
            torch.nn.LayerNorm(self.width),
            peers.torch_linear(params["Dense_0"]),
        )


def _heads(x: Any) -> Any:
    return x.reshape(*x.shape[:2], -1, HEAD)


class _FlaxBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        width, normed = x.shape[-1], nn.LayerNorm(1e-5)(x)
        q, k, v = (_heads(nn.Dense(width)(normed)) for _ in range(3))
        x += nn.Dense(width)(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = nn.gelu(nn.Dense(4 * width)(nn.LayerNorm(1e-5)(x)), approximate=False)
        return x + nn.Dense(width)(hidden)


class _FlaxDecoder(nn.Module):
    size: Decoder

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(self.size.vocabulary, self.size.width, name="embed")(ids)
        for index in range(self.size.layers):
            x = _FlaxBlock(name=f"block{index}")(x)
        return nn.Dense(self.size.vocabulary)(nn.LayerNorm(1e-5)(x))


class _TorchBlock(torch.nn.Module):
    def __init__(self, params: Any, width: int) -> None:
        super().__init__()
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(width) for _ in range(2))
        self.dense = torch.nn.ModuleList(peers.torch_linear(params[f"Dense_{i}"]) for i in range(6))

    def forward(self, x):
        *projections, out, up, down = self.dense
        normed = self.norms[0](x)
        q, k, v = (_heads(layer(normed)).transpose(1, 2) for layer in projections)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + out(attended.transpose(1, 2).flatten(2))
        return x + down(torch.nn.functional.gelu(up(self.norms[1](x))))


def residual_net(blocks: int, channels: int, stride: int = 1) -> cx.Sequential:
    def unit(stride: int = 1) -> list[Any]:
        return [L.Conv(channels, (3, 3), stride, padding="same", use_bias=False), L.BatchNorm()]

    def block() -> cx.Model:
        x = cx.Input()
        return cx.Model(x, L.ReLU()(x + cx.Sequential([*unit(), L.ReLU(), *unit()])(x)))

    body = [block() for _ in range(blocks)]
    return cx.Sequential([*unit(stride), L.ReLU(), *body, lambda x: x.mean((1, 2)), L.Dense(10)])
