"""The ways to run one call of attention, and when each can and should."""

import functools

import jax
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.attend import tiled
from ccvjax.ops.attend.reference import reference
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering
from ccvjax.tiling.key_ranges import Pattern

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
    passes = (functools.partial(f, **settings) for f in (tiled.forward, tiled.backward))
    few = q.size // q.shape[3] * k.shape[1] <= 2**16
    return [
        Lowering(
            "xla",
            "tiles",
            with_gradient(plain, *passes),
            slower="the scores are few" if few else None,
        ),
        Lowering("reference", "reference", plain),
    ]
