"""GPT-2 and ResNet as users of Flax and of PyTorch write them, with the weights of ours."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchvision
from torch.nn import functional

from benchmarks import peers
from benchmarks.harness import on_gpu

COMPUTE = jnp.bfloat16
HEAD = 64
_dense = functools.partial(nn.Dense, dtype=COMPUTE)
_norm = functools.partial(nn.LayerNorm, 1e-5, dtype=COMPUTE)


def _with_joined_projections(params: Any) -> Any:
    """GPT-2's parameters with one projection for queries, keys and values, as it is published."""

    def block(ours: Any) -> Any:
        parts = (ours["attention"][name] for name in ("query", "key", "value"))
        joined = jax.tree.map(lambda *xs: np.concatenate(xs, -1), *parts)
        norms = {name: ours[name] for name in ("norm1", "norm2")}
        return {"qkv": joined, "output": ours["attention"]["output"], **ours["mlp"], **norms}

    rest = {name: params[name] for name in ("embedding", "positions", "norm")}
    return rest | {index: block(ours) for index, ours in params["blocks"].items()}


class _FlaxBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        qkv = _dense(3 * width, name="qkv")(_norm(name="norm1")(x))
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, HEAD), 3, axis=2)
        attended = jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation="cudnn" if on_gpu() else "xla"
        )
        x += _dense(width, name="output")(attended.reshape(x.shape))
        hidden = nn.gelu(_dense(4 * width, name="up")(_norm(name="norm2")(x)))
        return x + _dense(width, name="down")(hidden)


def flax_gpt2(ours: Any, variables: Any) -> tuple[nn.Module, Any]:
    class GPT2(nn.Module):
        @nn.compact
        def __call__(self, ids):
            words = nn.Embed(ours.vocab_size, ours.width, dtype=COMPUTE, name="embedding")
            places = nn.Embed(ours.max_length, ours.width, dtype=COMPUTE, name="positions")
            x = words(ids) + places(jnp.arange(ids.shape[1]))
            for index in range(ours.depth):
                x = _FlaxBlock(name=str(index))(x)
            return words.attend(_norm(name="norm")(x))

    return GPT2(), {"params": _with_joined_projections(variables["params"])}


class _TorchBlock(torch.nn.Module):
    def __init__(self, params: Any, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        self.qkv, self.output, self.up, self.down = (
            peers.torch_linear(params[name]) for name in ("qkv", "output", "up", "down")
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (-1, HEAD)).transpose(1, 2).chunk(3, 1)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


def torch_gpt2(ours: Any, variables: Any) -> torch.nn.Module:
    params = _with_joined_projections(variables["params"])

    class GPT2(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.places = (
                torch.nn.Parameter(torch.tensor(params[name]["embedding"]))
                for name in ("embedding", "positions")
            )
            blocks = (_TorchBlock(params[str(index)], ours.width) for index in range(ours.depth))
            self.body = torch.nn.Sequential(*blocks, torch.nn.LayerNorm(ours.width))

        def forward(self, ids):
            x = functional.embedding(ids, self.words) + self.places[: ids.shape[1]]
            return functional.linear(self.body(x), self.words)

    return GPT2()


def _convolutions(ours: Any, params: Any) -> list[np.ndarray]:
    """A ResNet's kernels, in the order in which both peers create theirs."""
    units = [params["trunk"]["stem0"]]
    for stage, depth in enumerate(ours.depths):
        for block in (params["trunk"][f"stage{stage + 1}_{index}"] for index in range(depth)):
            units += [block[x] for x in ("unit0", "unit1", "unit2", "shortcut") if x in block]
    return [unit["conv"]["kernel"] for unit in units]


def flax_resnet(ours: Any, variables: Any) -> tuple[nn.Module, Any]:
    def unit(x, features, side, stride=1):
        x = nn.Conv(features, (side, side), stride, side // 2, use_bias=False, dtype=COMPUTE)(x)
        return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=COMPUTE)(x)

    class ResNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
            for stage, (depth, width) in enumerate(zip(ours.depths, ours.bottlenecks, strict=True)):
                for index in range(depth):
                    stride = 2 if stage and not index else 1
                    y = nn.relu(unit(nn.relu(unit(x, width, 1)), width, 3, stride))
                    y = unit(y, 4 * width, 1)
                    x = nn.relu(y + (x if index else unit(x, 4 * width, 1, stride)))
            return _dense(ours.classes, name="head")(x.mean((1, 2)))

    params, statistics = {"head": variables["params"]["head"]}, {}
    for index, kernel in enumerate(_convolutions(ours, variables["params"])):
        zeros = np.zeros(kernel.shape[-1], np.float32)
        params[f"Conv_{index}"] = {"kernel": kernel}
        params[f"BatchNorm_{index}"] = {"scale": zeros + 1, "bias": zeros}
        statistics[f"BatchNorm_{index}"] = {"mean": zeros, "var": zeros + 1}
    return ResNet(), {"params": params, "batch_stats": statistics}


def torch_resnet(ours: Any, variables: Any) -> torch.nn.Module:
    network = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, ours.depths)
    network.fc = peers.torch_linear(variables["params"]["head"])
    layers = [x for x in network.modules() if isinstance(x, torch.nn.Conv2d)]
    for layer, kernel in zip(layers, _convolutions(ours, variables["params"]), strict=True):
        layer.weight.data.copy_(torch.tensor(kernel).permute(3, 2, 0, 1))
    return network.to(memory_format=torch.channels_last)
