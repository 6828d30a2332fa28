"""Single layers, forward and backward, against plain JAX and PyTorch with channels last."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.harness import OURS, Case
from benchmarks.passes import Arrays, JaxPasses, TorchPasses, normal
from ccvjax import layers as L

Function = Callable[..., Any]


def case(
    name: str, arrays: Arrays, ours: Function, plain: Function, pytorch: Function, **options: Any
) -> Case:
    contenders = {
        OURS: JaxPasses(ours, arrays),
        "plain JAX": JaxPasses(plain, arrays),
        "PyTorch": TorchPasses(pytorch, arrays, **options),
    }
    return Case(name, contenders)


def applied(layer: nn.Module, *names: str) -> Function:
    """`layer` as a function of its inputs, then of the parameters with these names."""

    def run(*args: Any) -> Any:
        split = len(args) - len(names)
        return layer.apply({"params": dict(zip(names, args[split:], strict=True))}, *args[:split])

    return run


def on_images(function: Function) -> Function:
    return lambda x, *rest: function(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


def ids(count: int, limit: int) -> np.ndarray:
    return np.random.default_rng(0).integers(limit, size=count, dtype=np.int32)


def hadamard(rows: int, n: int) -> Case:
    @functools.cache
    def matrix() -> np.ndarray:
        step = np.float32([[1, 1], [1, -1]])
        return functools.reduce(np.kron, [step] * (n.bit_length() - 1))

    def butterfly(x: Any) -> Any:
        for level in range(n.bit_length() - 1):
            x = x.reshape(rows, -1, 2, 1 << level)
            x = jnp.stack([x[:, :, 0] + x[:, :, 1], x[:, :, 0] - x[:, :, 1]], axis=2)
        return x.reshape(rows, n)

    functions = {OURS: applied(L.WalshHadamardTransform()), "butterfly": butterfly}
    # Beyond that the dense product is by far the slower peer, and its matrix takes gigabytes.
    if n <= 4096:
        functions["dense"] = lambda x: x @ matrix()
    contenders = {name: JaxPasses(f, lambda: [normal(0, rows, n)]) for name, f in functions.items()}
    return Case(f"walsh_hadamard_transform {rows}x{n}", contenders)


def conv_transpose(shape: tuple[int, ...], features: int, size: int, stride: int, pad: int) -> Case:
    def plain(x: Any, kernel: Any, bias: Any) -> Any:
        padding = [(size - 1 - pad,) * 2] * 2
        return jax.lax.conv_transpose(x, kernel[::-1, ::-1], (stride,) * 2, padding) + bias

    return case(
        f"ConvTranspose {list(shape)} to {features}, {size}x{size} stride {stride}",
        lambda: [normal(0, *shape), normal(1, size, size, shape[3], features), normal(2, features)],
        applied(L.ConvTranspose(features, size, stride, pad), "kernel", "bias"),
        plain,
        on_images(lambda x, w, b: F.conv_transpose2d(x, w.permute(2, 3, 0, 1), b, stride, pad)),
        orders={1: (2, 0, 1, 3)},
    )


def upsample(shape: tuple[int, ...], scale: float, method: str) -> Case:
    size = [round(n * scale) for n in shape[1:3]]
    mode = "nearest-exact" if method == "nearest" else method

    def plain(x: Any) -> Any:
        if method == "nearest" and isinstance(scale, int):
            return x.repeat(scale, 1).repeat(scale, 2)
        return jax.image.resize(x, (shape[0], *size, shape[3]), method)

    return case(
        f"Upsample {list(shape)} by {scale}, {method}",
        lambda: [normal(0, *shape)],
        applied(L.Upsample(scale, method)),
        plain,
        on_images(lambda x: F.interpolate(x, size, mode=mode)),
    )


def group_norm(shape: tuple[int, ...], groups: int) -> Case:
    return case(
        f"GroupNorm {list(shape)}, {groups} groups",
        lambda: [normal(0, *shape), normal(1, shape[3]), normal(2, shape[3])],
        applied(L.GroupNorm(groups), "scale", "bias"),
        applied(nn.GroupNorm(groups, epsilon=1e-5), "scale", "bias"),
        on_images(lambda x, scale, bias: F.group_norm(x, groups, scale, bias)),
    )


def embedding(count: int, vocabulary: int, features: int) -> Case:
    return case(
        f"Embedding {count} ids of {vocabulary}x{features}",
        lambda: [ids(count, vocabulary), normal(0, vocabulary, features)],
        applied(L.Embedding(vocabulary, features), "embedding"),
        applied(nn.Embed(vocabulary, features), "embedding"),
        F.embedding,
    )


def partition(rows: int, n: int, kth: int) -> Case:
    def distinct() -> list[np.ndarray]:
        values = np.tile(np.linspace(-1, 1, n, dtype=np.float32), (rows, 1))
        return [np.random.default_rng(0).permuted(values, axis=1)]

    return case(
        f"Partition {rows}x{n}, top {kth}",
        distinct,
        lambda x: applied(L.Partition(kth, descending=True))(x)[0],
        lambda x: jax.lax.top_k(x, kth)[0],
        lambda x: torch.topk(x, kth)[0],
    )


def scatter_add(rows: int, features: int, bins: int) -> Case:
    return case(
        f"ScatterAdd {rows}x{features} into {bins}",
        lambda: [normal(0, rows, features), ids(rows, bins)],
        applied(L.ScatterAdd(bins)),
        lambda x, indices: jax.ops.segment_sum(x, indices, bins),
        lambda x, indices: x.new_zeros(bins, features).index_add_(0, indices, x),
    )


def cases() -> Iterator[Case]:
    for rows, n in [(4096, 128), (2048, 256), (1024, 1024), (256, 4096), (64, 16384)]:
        yield hadamard(rows, n)
    yield conv_transpose((16, 16, 16, 128), 64, 4, 2, 1)
    yield conv_transpose((8, 32, 32, 64), 32, 2, 2, 0)
    yield conv_transpose((8, 32, 32, 64), 64, 3, 2, 1)
    yield conv_transpose((16, 32, 32, 64), 3, 4, 2, 1)
    yield conv_transpose((8, 32, 32, 32), 32, 3, 1, 1)
    yield upsample((8, 32, 32, 64), 2, "nearest")
    yield upsample((8, 32, 32, 64), 2, "bilinear")
    yield upsample((8, 40, 40, 64), 1.5, "bilinear")
    yield upsample((4, 128, 128, 3), 2, "bilinear")
    yield group_norm((16, 32, 32, 64), 8)
    yield group_norm((8, 16, 16, 256), 32)
    yield group_norm((2, 64, 64, 320), 32)
    yield embedding(4096, 10000, 256)
    yield embedding(8192, 256, 128)
    yield embedding(2048, 32000, 512)
    yield partition(64, 32000, 50)
    yield partition(1024, 1000, 5)
    yield partition(4096, 64, 4)
    yield scatter_add(8192, 256, 1024)
    yield scatter_add(100000, 16, 1000)
