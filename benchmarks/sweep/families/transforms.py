"""Rotations, fused norms, residual streams, the Hadamard transform and LSSC."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.sweep.work import LARGE, SMALL, Drawn, Work, sized
from ccvjax import layers as L
from ccvjax import ops


def _rotate(a, b):
    (a_re, a_im), (b_re, b_im) = ((x[..., ::2], x[..., 1::2]) for x in (a, b))
    return jnp.stack([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], -1).reshape(a.shape)


def _torch_rotate(a, b):
    a, b = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (a, b))
    return torch.view_as_real(a * b).flatten(-2)


def rms_norm(x, scale):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale


def torch_rms_norm(x, scale):
    return F.rms_norm(x, scale.shape, scale, 1e-6)


def _streams(n: int, sigmoid, softmax):
    """Written with the methods that both libraries share."""

    def reduce(mix, scale, base, residual):
        cuts = slice(n), slice(n, 2 * n), slice(2 * n, None)
        pre, post, square = (mix[:, cut] * scale[i] + base[cut] for i, cut in enumerate(cuts))
        square = softmax(square.reshape(-1, n, n), -1) + 1e-6
        for axis in [1] + [2, 1] * 19:
            square = square / (square.sum(axis, keepdims=True) + 1e-6)
        mixed = ((sigmoid(pre) + 1e-6)[..., None] * residual).sum(1)
        return 2 * sigmoid(post), square.reshape(-1, n * n), mixed

    def expand(block, residual, post, square):
        return post[..., None] * block[:, None] + square.reshape(-1, n, n).mT @ residual

    return reduce, expand


def _hyper_connection(tokens: int, n: int, width: int, through) -> Iterator[Work]:
    residual, mix = (tokens, n, width), 2 * n + n * n
    inputs = {
        "reduce": [(tokens, mix), (3,), (mix,), residual],
        "expand": [(tokens, width), residual, (tokens, n), (tokens, n * n)],
    }
    peers = _streams(n, jax.nn.sigmoid, jax.nn.softmax), _streams(n, torch.sigmoid, torch.softmax)
    for operation, *pair in zip(inputs, *peers, strict=True):
        layer = L.HyperConnection(n, operation=operation)
        yield Work("HyperConnection", layer, *pair, inputs[operation], operation, through)


def _hadamard(rows: int, n: int, through=None) -> Iterator[Work]:
    """The peers take a dense product up to 512 columns, and a butterfly beyond."""

    def peer(xp, convert):
        if n <= 512:
            matrix = functools.reduce(
                np.kron, [np.float32([[1, 1], [1, -1]])] * (n.bit_length() - 1)
            )
            typed = functools.cache(lambda dtype: convert(matrix, dtype))
            return lambda x: x @ typed(x.dtype)

        def butterfly(x):
            for level in range(n.bit_length() - 1):
                x = x.reshape(rows, -1, 2, 1 << level)
                x = xp.stack([x[:, :, 0] + x[:, :, 1], x[:, :, 0] - x[:, :, 1]], 2)
            return x.reshape(rows, n)

        return butterfly

    peers = peer(jnp, np.astype), peer(torch, lambda x, dtype: torch.tensor(x, dtype=dtype))
    work = Work("walsh_hadamard_transform", ops.walsh_hadamard_transform, *peers, [(rows, n)])
    yield work
    if through is LARGE:
        yield work.in_bfloat16()
    if through:
        layer = L.WalshHadamardTransform()
        yield Work("WalshHadamardTransform", layer, *peers, [(rows, n)], "", through)


def _lssc(xp, convert, reinterpret):
    """Both directions for whole blocks of NCHW, with each word held as an int32."""
    shifts = xp.asarray(np.arange(0, 16, 2, dtype=np.int32))

    def compress(x):
        n, c, h, w = x.shape
        x = convert(convert(x, xp.float16), xp.float32)
        blocks = x.reshape(n, c, h // 4, 4, w // 4, 4).swapaxes(3, 4).reshape(-1, 2, 8)
        low, high = (f(blocks, (1, 2), keepdims=True) for f in (xp.amin, xp.amax))
        codes = ((blocks - low) * (3 / (high - low).clip(1e-6)) + 0.5).clip(0, 3)
        bounds = reinterpret(convert(xp.hstack([low, high])[..., 0], xp.float16), xp.int16)
        packed = convert((convert(codes, xp.int32) << shifts).sum(-1), xp.int16)
        return reinterpret(xp.hstack([bounds, packed]), xp.uint16).reshape(n, c, h // 4, w)

    def decompress(words):
        n, c, rows, w = words.shape
        words = reinterpret(words, xp.int16).reshape(-1, 4, 1)
        bounds = convert(reinterpret(words[:, :2], xp.float16), xp.float32)
        codes = convert(words[:, 2:], xp.int32) >> shifts & 3
        x = convert(bounds[:, :1] + (bounds[:, 1:] - bounds[:, :1]) / 3 * codes, xp.float16)
        return x.reshape(n, c, rows, w // 4, 4, 4).swapaxes(3, 4).reshape(n, c, 4 * rows, w)

    return compress, decompress


def _codec(*shape: int) -> Iterator[Work]:
    plain = _lssc(jnp, jnp.astype, jax.lax.bitcast_convert_type)
    pytorch = _lssc(torch, torch.Tensor.to, torch.Tensor.view)
    # These values fall on no boundary between codes, where rounding could differ.
    image = Drawn(shape, lambda r, shape: np.float32(r.choice([0, 1, 3, 10], shape)))
    yield Work("lssc_compress", ops.lssc_compress, plain[0], pytorch[0], [image], tolerance=1e-9)
    n, c, h, w = shape
    words = Drawn((n, c, h // 4, w), lambda r, shape: r.integers(0x4000, size=shape, dtype="H"))
    ours = functools.partial(ops.lssc_decompress, shape=shape)
    yield Work("lssc_decompress", ours, plain[1], pytorch[1], [words], tolerance=2e-3)


def works() -> Iterator[Work]:
    small, large = ([(b, t, h, 96), (1, t, 1, 96)] for b, t, h in ((1, 37, 6), (3, 501, 10)))
    yield from sized("Cmul", L.Cmul(), _rotate, _torch_rotate, small, large)
    yield from sized(
        "RMSNormCmul",
        L.RMSNormCmul(1e-6),
        lambda x, rotation, scale: _rotate(rms_norm(x, scale), rotation),
        lambda x, rotation, scale: _torch_rotate(torch_rms_norm(x, scale), rotation),
        small,
        large,
    )
    yield from sized(
        "RMSNormGated",
        L.RMSNormGated(1e-6),
        lambda x, gate, scale: rms_norm(x, scale) * jax.nn.silu(gate),
        lambda x, gate, scale: torch_rms_norm(x, scale) * F.silu(gate),
        [(1, 37, 1000)] * 2,
        [(7, 211, 1000)] * 2,
        bfloat16=True,
    )
    yield from _hyper_connection(7, 3, 1000, SMALL)
    yield from _hyper_connection(601, 4, 500, LARGE)
    yield from _hadamard(1, 8192, SMALL)
    yield from _hadamard(701, 2048, LARGE)
    yield from _hadamard(5003, 128)
    yield from _hadamard(9001, 64)
    yield from _codec(1, 3, 100, 100)
    yield from _codec(9, 50, 60, 52)
