"""Compiles a step of a 7-billion-parameter decoder for 64 H100s, with no GPU, and prints XLA's
analysis. It needs the packages that compile kernels: see docs/backends.md."""

import jax
import jax.numpy as jnp
import optax

import ccvjax as cx
from ccvjax import layers as L
from tests.support.kernels import h100_mesh

DEVICES, LAYERS, WIDTH, HIDDEN, HEAD, VOCABULARY, LENGTH = 64, 32, 4096, 11008, 128, 32000, 4096


def decoder() -> cx.Sequential:
    def dense(features: int) -> L.Dense:
        return L.Dense(features, use_bias=False)

    x = cx.Input()
    normed = L.RMSNorm()(x)
    q, k, v = (
        dense(WIDTH)(normed).pipe(lambda x: x.reshape(*x.shape[:2], -1, HEAD)) for _ in "qkv"
    )
    y = x + L.Attention(causal=True, project_output=True, use_bias=False)(q, k, v)
    normed = L.RMSNorm()(y)
    block = cx.Model(
        x, y + dense(WIDTH)(L.SwishMul()(dense(HIDDEN)(normed), dense(HIDDEN)(normed)))
    )
    blocks = L.Repeat(block, LAYERS, checkpoint=True)
    return cx.Sequential([L.Embedding(VOCABULARY, WIDTH), blocks, L.RMSNorm(), dense(VOCABULARY)])


if __name__ == "__main__":
    program = cx.compile(
        decoder(),
        jax.ShapeDtypeStruct((DEVICES, LENGTH), jnp.int32),
        loss=cx.losses.softmax_cross_entropy,
        optimizer=optax.adamw(3e-4),
        dtype=jnp.bfloat16,
        devices=h100_mesh(DEVICES),
        shard_params=True,
        donate=True,
    )
    print(program.summary().splitlines()[-1])
    print(program.explain().splitlines()[-2])
    memory = program.lower().compile().memory_analysis()
    print(f"State and batch on each device: {memory.argument_size_in_bytes / 2**30:.2f} GiB")
    print(f"Workspace on each device: {memory.temp_size_in_bytes / 2**30:.2f} GiB")
