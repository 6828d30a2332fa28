"""GPT-2 and ResNet-50 as users of Flax and of PyTorch write them, for bfloat16 on a GPU."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch
from torch.nn import functional

from benchmarks.harness import on_gpu

COMPUTE = jnp.bfloat16
HEAD = 64


@dataclasses.dataclass(frozen=True)
class GPT2Size:
    layers: int = 12
    width: int = 768
    vocabulary: int = 50257
    positions: int = 1024


class FlaxBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        width, dense = x.shape[-1], functools.partial(nn.Dense, dtype=COMPUTE)
        qkv = dense(3 * width)(nn.LayerNorm(1e-5, dtype=COMPUTE)(x))
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, HEAD), 3, axis=2)
        attended = jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation="cudnn" if on_gpu() else "xla"
        )
        x += dense(width)(attended.reshape(x.shape))
        hidden = nn.gelu(dense(4 * width)(nn.LayerNorm(1e-5, dtype=COMPUTE)(x)))
        return x + dense(width)(hidden)


class FlaxGPT2(nn.Module):
    size: GPT2Size

    @nn.compact
    def __call__(self, ids):
        tokens = nn.Embed(self.size.vocabulary, self.size.width, dtype=COMPUTE)
        positions = nn.Embed(self.size.positions, self.size.width, dtype=COMPUTE)
        x = tokens(ids) + positions(jnp.arange(ids.shape[1]))
        for _ in range(self.size.layers):
            x = FlaxBlock()(x)
        return tokens.attend(nn.LayerNorm(1e-5, dtype=COMPUTE)(x))


class TorchBlock(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.ln_1(x)).unflatten(2, (-1, HEAD)).transpose(1, 2).chunk(3, 1)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class TorchGPT2(torch.nn.Module):
    def __init__(self, size: GPT2Size) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(size.vocabulary, size.width)
        self.positions = torch.nn.Embedding(size.positions, size.width)
        self.blocks = torch.nn.Sequential(*(TorchBlock(size.width) for _ in range(size.layers)))
        self.norm = torch.nn.LayerNorm(size.width)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return functional.linear(self.norm(self.blocks(x)), self.tokens.weight)


class FlaxResNet50(nn.Module):
    """Creates its layers in the order of torchvision's."""

    @nn.compact
    def __call__(self, x):
        def unit(x, features, side, stride=1):
            conv = nn.Conv(features, (side, side), stride, side // 2, use_bias=False, dtype=COMPUTE)
            return nn.BatchNorm(False, momentum=0.9, dtype=COMPUTE)(conv(x))

        x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for index in range(blocks):
                width, stride = 64 << stage, 2 if stage and not index else 1
                y = nn.relu(unit(nn.relu(unit(x, width, 1)), width, 3, stride))
                y = unit(y, 4 * width, 1)
                x = nn.relu(y + (x if index else unit(x, 4 * width, 1, stride)))
        return nn.Dense(1000, dtype=COMPUTE)(x.mean((1, 2)))
