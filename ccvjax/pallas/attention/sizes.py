"""The sizes that the attention kernels take. This module does not import Pallas."""

import jax.numpy as jnp
from jaxtyping import Array

from ccvjax.pallas.requirements import VMEM_BUDGET, vmem_bytes
from ccvjax.tiling.key_ranges import Pattern

LANES = 128
# A head is padded with zeros to a multiple of the step.
HOPPER_HEAD_STEP, TPU_HEAD_STEP = 64, 16
HOPPER_LARGEST_HEAD = 128
# The rows of one warpgroup.
ROWS = 64


def hopper_head(q: Array, v: Array) -> int:
    """The one size to which both kinds of head are padded.

    With 64 and 128 mixed, the dq kernel would multiply two 64 × 64 tiles from registers in one
    loop. The assembler of CUDA 13.0 then overwrites the one that the next turn needs.
    """
    return (
        HOPPER_HEAD_STEP if max(q.shape[3], v.shape[3]) <= HOPPER_HEAD_STEP else HOPPER_LARGEST_HEAD
    )


def hopper_forward(q: Array, k: Array, pattern: Pattern) -> tuple[int, int]:
    """The computing warpgroups and the length of a tile, as the next two give them.

    With a narrow head the softmax takes as long as the products, and a third warpgroup fills the
    gap. Short or masked rows would waste more of its taller blocks than that gains.
    """
    if q.shape[1] <= ROWS:
        return 1, 128
    plain = pattern.window is None and pattern.q_segments is None
    long = k.shape[1] >= (2048 if pattern.causal else 1024) and q.shape[1] >= 1024
    return 3 if q.shape[3] == 64 and plain and long else 2, 128


def hopper_query_gradient(q: Array) -> tuple[int, int]:
    """The tile must not be as long as the head is deep: see `hopper_head`."""
    return 2, 128 if q.shape[3] == 64 else 64


def hopper_key_gradients(q: Array, pattern: Pattern) -> tuple[int, int]:
    """The longer tile leaves no registers for limits that differ from query to query."""
    plain = pattern.q_segments is None and (
        pattern.q_offset is None or pattern.q_offset.shape[1] == 1
    )
    return 2, 128 if q.shape[3] == 64 and plain else 64


def tpu_tile(q: Array, k: Array, v: Array, pattern: Pattern) -> int:
    """The side of a tile: the largest that fits VMEM and is not mostly padding or masked."""
    reach = min(q.shape[1], k.shape[1], pattern.window or k.shape[1])
    fitting = (size for size in (512, 256) if size <= reach and tpu_vmem(q, v, size) <= VMEM_BUDGET)
    return next(fitting, LANES)


def tpu_vmem(q: Array, v: Array, size: int) -> int:
    """A bound on the VMEM that any of the three kernels holds."""
    heads = [shape for x in (q, v) for shape in ((size, x.shape[3]), (x.shape[3], size))]
    vectors = [((1, size), jnp.float32)] * 5 + [((size, 1), jnp.int32)]
    # Each layout of a head is read at most once and written at most once.
    blocks = [(shape, q.dtype) for shape in 2 * heads] + vectors
    # The sums, and the scores, weights, their two gradients and the mask.
    scratch = [(shape, jnp.float32) for shape in heads[::2] + [(size, size)] * 5]
    return vmem_bytes(blocks, scratch)
