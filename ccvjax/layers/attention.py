"""The attention layer."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ccvjax import context
from ccvjax.layers.base import Layer, fan_in_uniform
from ccvjax.layers.dense import project
from ccvjax.ops.arrays import as_array, as_host_array, describe, is_float
from ccvjax.ops.attend.entry import attention

__all__ = ["Attention"]


class Attention(Layer):
    """`softmax(scale · q @ kᵀ + mask) @ v` for each head: ccv's `scaled_dot_product_attention`.

    Called as `layer(q, k, v, mask=None, sinks=, offsets=, segment_ids=, q_offset=)`. The operands
    are `[batch, length, heads, depth]`, or `[batch, length, depth]` for one head. `ops.attention`
    explains `causal`, `window`, `sinks`, `segment_ids`, `q_offset` and `dropout`, which acts only
    in training.

    A floating-point `mask` is added to the scores, as in ccv; a boolean one is True where a query
    attends. `offsets=(q_offsets, kv_offsets)` is ccv's form of packing: sequence s is the tokens
    from `offsets[s]` up to `offsets[s + 1]`, and is causal by its own two lengths. Tokens past
    the last offset are padding.

    `project_output=True` joins the heads and applies a square `kernel`, uniform on ±√(6 / width)
    at first, and a `bias`. Otherwise the layer has no parameters.

    Unlike in ccv, `scale` defaults to 1/√depth, all options combine, the mask has a gradient, and
    a row that is masked throughout gives zeros.
    """

    scale: float | None = None
    causal: bool = False
    window: int | None = None
    project_output: bool = False
    use_bias: bool = True
    backend: str | None = None
    dropout: float = 0.0

    def check(self) -> None:
        self.require(self.backend in (None, *context.BACKENDS), "backend", f"in {context.BACKENDS}")
        self.require(0 <= self.dropout < 1, "dropout", "in [0, 1)")
        if self.window is not None:
            self.require_positive("window")
            self.require(self.causal, "causal", "True when there is a window")

    def forward(
        self,
        q: Float[Array, "batch query *head depth"],
        k: Float[Array, "batch key *kv_head depth"],
        v: Float[Array, "batch key *kv_head value"],
        mask: Any = None,
        *,
        sinks: Any = None,
        offsets: Any = None,
        segment_ids: Any = None,
        q_offset: Any = None,
    ) -> Float[Array, "batch query ..."]:
        if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim:
            raise ValueError(
                "q, k and v must all be [batch, length, heads, depth], or all "
                "[batch, length, depth] for one head."
            )
        one_head = q.ndim == 3
        q, k, v = (self.cast(x[:, :, None] if one_head else x) for x in (q, k, v))
        options = {"segment_ids": segment_ids, "q_offset": q_offset}
        if offsets is not None:
            if segment_ids is not None or q_offset is not None:
                raise ValueError("offsets cannot be combined with segment_ids or q_offset.")
            options, valid = _packing(offsets, q, k, self.causal)
        if mask is not None:
            options |= _mask_option(as_array(mask), one_head)
        if self.dropout and context.is_training():
            options |= {"dropout": self.dropout, "key": self.make_rng("dropout")}

        y = attention(
            q,
            k,
            v,
            scale=self.scale,
            causal=self.causal,
            window=self.window,
            sinks=sinks,
            backend=self.backend,
            **options,
        )
        if offsets is not None:
            y *= jnp.where(valid, 1, jnp.nan).astype(y.dtype)
        if not self.project_output:
            return y[:, :, 0] if one_head else y
        width = math.prod(y.shape[2:])
        kernel = self.weight("kernel", fan_in_uniform(width), (width, width))
        bias = self.weight("bias", nn.initializers.zeros, (width,)) if self.use_bias else None
        return project(y.reshape(*y.shape[:2], width), kernel, bias)


def _mask_option(mask: Array, one_head: bool) -> dict[str, Array]:
    if mask.ndim == 3:
        if not one_head and mask.shape[0] != 1:
            raise ValueError(
                f"The first axis of the mask {describe(mask)} could be the batch or the heads. "
                "Give it as [batch or 1, heads or 1, queries, keys]."
            )
        mask = mask[:, None]
    return {"bias" if is_float(mask) else "mask": mask}


def _packing(
    offsets: Any, q: Array, k: Array, causal: bool
) -> tuple[dict[str, Any], Bool[Array, ""]]:
    """The options of `attention` that mean the same as ccv's offsets, and if those are valid."""
    if not isinstance(offsets, tuple | list) or len(offsets) != 2:
        raise ValueError(f"offsets must be (q_offsets, kv_offsets), got {describe(offsets)}.")
    if q.shape[0] != 1:
        raise ValueError("offsets need all sequences in a batch of 1. Use segment_ids for more.")
    q_offsets, q_ids, q_valid = _sequences(offsets[0], q.shape[1], "q_offsets", padding=-1)
    k_offsets, k_ids, k_valid = _sequences(offsets[1], k.shape[1], "kv_offsets", padding=-2)
    if q_offsets.shape != k_offsets.shape:
        raise ValueError(f"Both offsets must count the same sequences, got {describe(offsets)}.")
    q_offset = (k_offsets - q_offsets)[q_ids + 1] if causal else None
    return {"segment_ids": (q_ids, k_ids), "q_offset": q_offset}, q_valid & k_valid


def _sequences(value: Any, length: int, name: str, padding: int) -> tuple[Array, Array, Array]:
    """The offsets, the sequence of each token, and whether the offsets are valid."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    offsets = as_array(value) if traced else as_host_array(value)
    if offsets.ndim != 1 or offsets.size < 2 or not np.issubdtype(offsets.dtype, np.integer):
        raise ValueError(f"{name} must be two or more integers in a row, got {describe(offsets)}.")
    offsets = offsets.astype(np.int32)
    valid = (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all() & (offsets[-1] <= length)
    if not traced and not valid:
        raise ValueError(
            f"{name} must start at 0, never fall, and end within the {length} tokens, "
            f"got {offsets.tolist()}."
        )
    tokens = jnp.arange(length)[None]
    ids = jnp.searchsorted(offsets[1:], tokens, side="right", method="compare_all")
    return jnp.asarray(offsets), jnp.where(tokens < offsets[-1], ids, padding), jnp.asarray(valid)
