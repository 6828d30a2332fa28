"""The ways to run one call of attention, and when each can and should."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.attend import cudnn, decoding, kernels, split_keys, tiled
from ccvjax.ops.attend.reference import reference
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.pallas.attention import sizes
from ccvjax.pallas.requirements import gpu_obstacle, tpu_obstacle
from ccvjax.tiling.key_ranges import Pattern

# Up to this many scores fit the processor's cache whole, and loops would only add overhead.
FEW_SCORES = 2**17
# Up to this many elements, copying a cache costs less than the checks that avoid the copy.
SMALL_CACHE = 2**14
# Up to this many keys, starting a block of rows weighs enough for the Hopper kernels to beat cuDNN
# in both passes. A causal mask halves the rows, and cuDNN spends more on its diagonal.
SHORT_ROWS, SHORT_CAUSAL_ROWS = 1024, 4096

_reference = jax.jit(reference, static_argnames="scale")


def lowerings(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    bias: Array | None,
    mask: Array | None,
    pattern: Pattern,
    *,
    scale: float,
) -> list[Lowering]:
    plain = functools.partial(_reference, scale=scale)
    if not (q.size and k.size and v.size):
        return [Lowering(name, "empty", plain) for name in ("xla", "reference")]
    settings = {"scale": scale, "on_cpu": context.platform() == "cpu"}
    forward, backward = (functools.partial(f, **settings) for f in (tiled.forward, tiled.backward))
    decode = functools.partial(decoding.attend, scale=scale)
    rows = q.shape[1] * q.shape[2]
    few_scores = q.shape[0] * rows * k.shape[1] <= FEW_SCORES and k.size <= 4 * FEW_SCORES
    few_queries = rows <= decoding.MOST_ROWS and 8 * q.shape[1] <= k.shape[1]
    dense = None if bias is None and mask is None else "it takes no mask or bias"
    kernel = functools.partial(kernels.attend, scale=scale, interpret=context.current().interpret)
    few = "the scores are few" if few_scores else None
    no_cudnn = dense or cudnn.obstacle(q, k, v, sinks, pattern)
    not_cudnn = no_cudnn or few or cudnn.objection(q, k)
    wins = k.shape[1] <= (SHORT_CAUSAL_ROWS if pattern.causal else SHORT_ROWS)
    beaten = None if not_cudnn or wins or pattern.window else "cuDNN is faster in one of the passes"
    hopper = functools.partial(kernel, module="hopper", head_step=sizes.hopper_head(q, v))
    no_hopper = dense or _hopper_obstacle(q, v)
    return [
        Lowering(
            "pallas",
            "Hopper kernel on parts of the keys",
            functools.partial(split_keys.attend, general=hopper, **kernel.keywords),
            platform="cuda",
            cannot=no_hopper or split_keys.obstacle(q, k),
            slower=few,
        ),
        Lowering(
            "pallas",
            "Hopper kernels",
            hopper,
            platform="cuda",
            cannot=no_hopper,
            slower=few or beaten,
        ),
        Lowering(
            "pallas",
            "TPU kernels",
            functools.partial(kernel, module="tpu", head_step=sizes.TPU_HEAD_STEP),
            platform="tpu",
            cannot=dense or _tpu_obstacle(q, v),
        ),
        Lowering(
            "cudnn",
            "cuDNN",
            functools.partial(cudnn.attend, scale=scale),
            platform="cuda",
            cannot=no_cudnn,
            slower=not_cudnn,
        ),
        Lowering(
            "xla",
            "cache in place",
            decode if settings["on_cpu"] else with_gradient(plain, forward, backward, decode),
            cannot=None if few_queries else "it is for a few queries and many keys",
            slower="the cache is small" if k.size <= SMALL_CACHE else unless_cpu(),
        ),
        Lowering(
            "xla",
            "tiles",
            with_gradient(plain, forward, backward),
            slower=few,
        ),
        Lowering("reference", "reference", plain),
    ]


def _hopper_obstacle(q: Array, v: Array) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, got {q.dtype}"
    if (size := max(q.shape[3], v.shape[3])) > sizes.HOPPER_LARGEST_HEAD:
        return f"it needs head sizes up to {sizes.HOPPER_LARGEST_HEAD}, got {size}"
    return gpu_obstacle()


def _tpu_obstacle(q: Array, v: Array) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        return f"it needs bfloat16 or float32, got {q.dtype}"
    return tpu_obstacle(sizes.tpu_vmem(q, v, sizes.LANES))
