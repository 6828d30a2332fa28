"""cuDNN, tokamax and FlexAttention, each given the same meaning in the fastest way we know.

None takes sinks. A sink scales a row's output by `sigmoid(log denominator − sink)`, and a fused
backward pass gives the right gradients if it is handed that output and the larger denominator.
Masks, offsets and block tables are made before the timing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def cudnn(work: Any) -> tuple[Callable[..., Any], Any]:
    # `jax.nn` offers neither packed documents nor a float32 denominator.
    from jax._src.cudnn import fused_attention_stablehlo as fused

    given, mask_type = {}, "CAUSAL" if work.causal else "NO_MASK"
    if work.filled:
        lengths = {"q_seqlen": 1, "kv_seqlen": work.filled}
        given = {name: np.full(work.batch, n, np.int32) for name, n in lengths.items()}
        mask_type = "PADDING"
    if work.documents:
        ids = work.segment_ids()
        starts = np.stack([np.searchsorted(row, np.arange(work.documents + 1)) for row in ids])
        for side in ("q", "kv"):
            given[f"{side}_seqlen"] = np.diff(starts).astype(np.int32)
            # An example's end is the next one's start, and must not be given twice.
            given[f"{side}_offsets"] = np.where(starts < work.length, starts, -1).astype(np.int32)
        mask_type = "PADDING_CAUSAL"
    attend = functools.partial(
        fused.dot_product_attention,
        scale=work.depth**-0.5,
        mask_type=fused.MaskType[mask_type],
        sliding_window_length=work.window,
    )
    return _with_sinks(lambda given, *qkv: attend(*qkv, **given), work), given


def tokamax(work: Any) -> tuple[Callable[..., Any], Any]:
    from tokamax._src.ops.attention import base, pallas_mosaic_gpu

    operation = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention()

    def attend(given: Any, *qkv: Any) -> Any:
        return operation(*qkv, mask=base.Mask(**given, is_causal=work.causal and not work.filled))

    given = {}
    if work.filled:
        given["k_end"] = np.int32([work.filled])
    if work.window or work.documents:
        first = work.first_keys()
        last = np.stack([np.searchsorted(row, np.arange(work.length), "right") for row in first])
        given = {"k_start": first[:, None], "q_end": last[:, None].astype(np.int32)}
    return _with_sinks(attend, work), given


def _with_sinks(attend: Callable[..., Any], work: Any) -> Callable[..., Any]:
    if not work.sinks:
        return lambda given, q, k, v, sinks: attend(given, q, k, v)

    def forward(given: Any, q: Any, k: Any, v: Any, sinks: Any) -> Any:
        _, pull_back = jax.vjp(functools.partial(attend, given), q, k, v)
        saved, structure = jax.tree.flatten(pull_back)
        rows = work.batch, work.heads, work.length
        out = max(i for i, x in enumerate(saved) if x.shape == q.shape)
        # cuDNN saves the logarithm of the denominator, and tokamax the peak and the sum.
        peak, *total = (i for i, x in enumerate(saved) if (x.shape, x.dtype) == (rows, "float32"))
        log_total = saved[peak] + sum(jnp.log(saved[i]) for i in total)
        log_share = jax.nn.log_sigmoid(log_total - sinks[:, None])
        saved[peak] -= log_share
        saved[out] = (saved[out] * jnp.exp(log_share).mT[..., None]).astype(q.dtype)
        return saved[out], (jax.tree.unflatten(structure, saved), saved[out], log_share)

    def backward(saved: Any, g: Any) -> Any:
        pull_back, out, log_share = saved
        delta = (out.astype(float) * g).sum(3).mT
        return None, *pull_back(g), (jnp.expm1(log_share) * delta).sum((0, 2))

    function = jax.custom_vjp(lambda *args: forward(*args)[0])
    function.defvjp(forward, backward)
    return function


def flex(work: Any, passes: str, *arrays: Any) -> Callable[[], Any]:
    import torch
    from torch.nn.attention import flex_attention

    def tensor(x: Any) -> Any:
        # A clone could still be running when JAX frees its source.
        return torch.from_dlpack(x.swapaxes(1, 2) if x.ndim == 4 else x)

    g, *inputs = (tensor(x) for x in arrays if x is not None)
    inputs = [x.requires_grad_(passes != "forward") for x in inputs]
    first_keys = tensor(jnp.asarray(work.first_keys()))

    def visible(example: Any, _head: Any, query: Any, key: Any) -> Any:
        near = query - key < work.window if work.window else key >= first_keys[example, query]
        return near & (key <= query)

    sizes = work.batch if work.documents else None, None, work.length, work.length
    blocks = flex_attention.create_block_mask(visible, *sizes, device=g.device)

    # After eight shapes, PyTorch would stop compiling and run the eager form.
    torch.compiler.reset()

    @torch.compile(dynamic=False)
    def attend(q: Any, k: Any, v: Any, sinks: Any = None) -> Any:
        options = {"block_mask": blocks, "enable_gqa": work.kv_heads is not None}
        if sinks is None:
            return flex_attention.flex_attention(q, k, v, **options)
        out, log_total = flex_attention.flex_attention(q, k, v, return_lse=True, **options)
        return (out * torch.sigmoid(log_total - sinks[:, None])[..., None]).to(out.dtype)

    def run() -> Any:
        out = attend(*inputs)
        gradients = () if passes == "forward" else torch.autograd.grad(out, inputs, g)
        return [x.transpose(1, 2) if x.ndim == 4 else x for x in (out, *gradients)]

    return run
