"""Attention by cuDNN, for the calls whose meaning it shares."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax.ops.attend.reference import reference
from ccvjax.ops.derivatives import with_gradient
from ccvjax.pallas.requirements import gpu_obstacle
from ccvjax.tiling.key_ranges import Pattern


def obstacle(q: Array, k: Array, v: Array, sinks: Array | None, pattern: Pattern) -> str | None:
    if any(x is not None for x in (sinks, pattern.q_offset, pattern.q_segments)):
        return "it takes no sinks, q_offset or segment_ids"
    if pattern.causal and q.shape[1] != k.shape[1]:
        return "it aligns the first query with the first key, so causal lengths must be equal"
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, got {q.dtype}"
    depth, value = q.shape[3], v.shape[3]
    if depth != value or depth % 8 or depth > 128:
        return f"it needs one head size, a multiple of 8 up to 128, got {depth} and {value}"
    if not _has_device():
        return "it needs an NVIDIA GPU of compute capability 8.0 or later in this process"
    return None


def objection(q: Array, k: Array) -> str | None:
    """Why it is not chosen unasked."""
    if q.shape[1] % 2 or k.shape[1] % 2:
        return "JAX gives it no gradient at odd lengths"
    return "it has passed its tests on Hopper alone" if gpu_obstacle() else None


def _has_device() -> bool:
    major = str(getattr(jax.devices()[0], "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8


def attend(*args: Any, scale: float) -> Array:
    pattern: Pattern = args[-1]
    fused = functools.partial(
        jax.nn.dot_product_attention,
        scale=scale,
        is_causal=pattern.causal,
        local_window_size=None if pattern.window is None else (pattern.window - 1, 0),
        implementation="cudnn",
    )
    return with_gradient(
        functools.partial(reference, scale=scale),
        forward=lambda *args: jax.vjp(fused, *args[:3]),
        backward=lambda args, pull_back, g: (*pull_back(g), *args[3:]),
        inference=lambda *args: fused(*args[:3]),
    )(*args)
