"""Non-maximum suppression."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ccvjax import context
from ccvjax.ops.arrays import as_array, as_float, describe, widen
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.sorting import by_digits

__all__ = ["nms"]

# On a CPU, this many passes over the boxes cost less than sorting them.
PICKS_BEFORE_SORTING = 64
# XLA reduces up to this many elements in one vectorised step.
RUN = 32
# An accelerator pays for every turn of a loop, so it takes larger blocks.
CPU_BLOCK, DEVICE_BLOCK = 128, 1024


class Boxes(NamedTuple):
    x1: Array
    y1: Array
    x2: Array
    y2: Array
    label: Array | None


class Progress(NamedTuple):
    """The indices chosen so far, and the ranks of all boxes: 0 for those that are dealt with."""

    chosen: Int[Array, " slot"]
    filled: Int[Array, ""]
    ranks: Int[Array, " box"]


Clash = Callable[[Boxes, Boxes], Bool[Array, "..."]]
Sort = Callable[[Array], Array]


def nms(
    boxes: Float[Array, "box 4"],
    scores: Float[Array, " box"],
    iou_threshold: float | Float[Array, ""],
    max_output: int,
    *,
    classes: Int[Array, " box"] | None = None,
    inclusive: bool = False,
    backend: str | None = None,
) -> tuple[Int[Array, " max_output"], Bool[Array, " max_output"]]:
    """The indices of the boxes that no better surviving box overlaps, and which slots hold one.

    Boxes are (x1, y1, x2, y2). Going down the scores, each survivor suppresses the later boxes of
    its class whose intersection over union with it is above `iou_threshold`, as in torchvision.
    With `inclusive=True` reaching the threshold is enough, as in ccv. Equal scores go in order of
    index. Unused slots hold −1. Use `jax.vmap` for several images.

    A box with a NaN neither suppresses nor is suppressed, and a NaN score comes first, so that
    it is not lost. Memory is linear in the number of boxes.
    """
    boxes, scores = (lax.stop_gradient(widen(as_float(x))) for x in (boxes, scores))
    classes = None if classes is None else as_array(classes)
    per_box = (scores,) if classes is None else (scores, classes)
    if boxes.shape[1:] != (4,) or any(x.shape != boxes.shape[:1] for x in per_box):
        raise ValueError(
            "nms needs boxes as [M, 4], and scores and classes as [M], got "
            f"{describe((boxes, per_box))}. Use jax.vmap for several images."
        )
    if not isinstance(max_output, numbers.Integral) or max_output < 0:
        raise ValueError(f"nms needs max_output to be a Python integer ≥ 0, got {max_output!r}.")
    check_threshold(iou_threshold)
    slots = min(int(max_output), len(boxes))
    if slots == 0:
        return jnp.full(max_output, -1, jnp.int32), jnp.zeros(max_output, bool)

    def lowering(backend: str, name: str, select: Callable[..., Array]) -> Lowering:
        return Lowering(backend, name, functools.partial(_run, select, slots, inclusive))

    on_cpu = context.platform() == "cpu"
    lowerings = [
        lowering("xla", "sorted blocks", _picks_then_blocks if on_cpu else _blocks_on_device),
        lowering("reference", "one box at a time", _picks),
    ]
    args = (boxes, scores, classes, lax.stop_gradient(jnp.asarray(iou_threshold, boxes.dtype)))
    chosen = dispatch("nms", lowerings, args, backend=backend, batched=(False,) * 4)
    indices = jnp.pad(chosen, (0, max_output - slots), constant_values=-1)
    return indices, indices >= 0


def check_threshold(threshold: Any) -> None:
    traced = isinstance(threshold, jax.core.Tracer)
    is_number = isinstance(threshold, numbers.Real) or getattr(threshold, "shape", None) == ()
    if not is_number or not (traced or 0 <= threshold <= 1):
        raise ValueError(f"NMS needs iou_threshold to be a number in [0, 1], got {threshold!r}.")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    select: Callable[..., Array],
    slots: int,
    inclusive: bool,
    corners: Array,
    scores: Array,
    classes: Array | None,
    threshold: Array,
) -> Int[Array, " slot"]:
    def clash(a: Boxes, b: Boxes) -> Array:
        iou = _intersection_over_union(a, b)
        close = iou >= threshold if inclusive else iou > threshold
        return close if classes is None else close & (a.label == b.label)

    x1, y1, x2, y2 = jnp.where(jnp.isnan(scores), jnp.nan, corners.T)
    start = Progress(jnp.full(slots, -1, jnp.int32), jnp.int32(0), _ranks(scores))
    start, boxes = varying_like(
        (start, Boxes(x1, y1, x2, y2, classes)), corners, scores, classes, threshold
    )
    return select(start, boxes, clash)


def _intersection_over_union(a: Boxes, b: Boxes) -> Array:
    width = jnp.maximum(jnp.minimum(a.x2, b.x2) - jnp.maximum(a.x1, b.x1), 0)
    height = jnp.maximum(jnp.minimum(a.y2, b.y2) - jnp.maximum(a.y1, b.y1), 0)
    areas = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1)
    return width * height / (areas - width * height)


def _ranks(scores: Array) -> Array:
    """Positive integers in the order of the scores, NaN highest."""
    scores = jnp.where(jnp.isnan(scores), jnp.nan, jnp.where(scores == 0, 0, scores))
    bits = lax.bitcast_convert_type(scores, jnp.dtype(f"uint{8 * scores.dtype.itemsize}"))
    return jnp.where(scores < 0, ~bits, bits | ~(~jnp.zeros_like(bits) >> 1))


def _take(boxes: Boxes, index: Any) -> Boxes:
    return jax.tree.map(lambda field: field[index], boxes)


def _argmax_by_runs(ranks: Array) -> Array:
    """`argmax`, which XLA does not vectorise, through a maximum of each run, which it does."""
    runs = ranks.reshape(-1, RUN)
    best = runs.max(1).argmax()
    return best * RUN + lax.dynamic_index_in_dim(runs, best, keepdims=False).argmax()


def _pick(
    progress: Progress, boxes: Boxes, clash: Clash, until: int, argmax: Callable[[Array], Array]
) -> Progress:
    """Chooses the best box that is left and drops those it suppresses, until `until` are chosen."""
    index = jnp.arange(len(progress.ranks))

    def unfinished(state: tuple[Progress, Array]) -> Array:
        (_, count, ranks), best = state
        return (count < until) & (ranks[best] > 0)

    def step(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        (chosen, count, ranks), best = state
        ranks = jnp.where(clash(_take(boxes, best), boxes) | (index == best), 0, ranks)
        return Progress(chosen.at[count].set(best.astype(jnp.int32)), count + 1, ranks), argmax(
            ranks
        )

    return lax.while_loop(unfinished, step, (progress, argmax(progress.ranks)))[0]


def _picks(start: Progress, boxes: Boxes, clash: Clash) -> Array:
    return _pick(start, boxes, clash, len(start.chosen), jnp.argmax).chosen


def _picks_then_blocks(start: Progress, boxes: Boxes, clash: Clash) -> Array:
    """Sorts only if boxes are left after the first few picks."""
    ranks, boxes = jax.tree.map(lambda x: jnp.pad(x, (0, -len(x) % RUN)), (start.ranks, boxes))
    picks = min(len(start.chosen), PICKS_BEFORE_SORTING, len(ranks) // 16)
    progress = _pick(start._replace(ranks=ranks), boxes, clash, picks, _argmax_by_runs)
    if picks == len(start.chosen):
        return progress.chosen
    return lax.cond(
        progress.ranks.any(),
        lambda: _blocks(progress, boxes, clash, CPU_BLOCK, _by_digits),
        lambda: progress.chosen,
    )


def _best_first(ranks: Array) -> Array:
    return jnp.argsort(~ranks).astype(jnp.int32)


def _by_digits(ranks: Array) -> Array:
    if ranks.dtype != jnp.uint32:
        return _best_first(ranks)
    return by_digits((ranks ^ jnp.uint32(2**31 - 1)).view(jnp.int32)[None])[0]


def _blocks(progress: Progress, boxes: Boxes, clash: Clash, size: int, sort: Sort) -> Array:
    """Goes down the sorted boxes `size` at a time, comparing them with survivors alone."""
    chosen, earlier, ranks = progress
    slots, size = len(chosen), min(size, len(ranks))
    order = jnp.pad(sort(ranks), (0, -len(ranks) % size))
    candidates = (ranks > 0).sum()
    lane = jnp.arange(size, dtype=jnp.int32)

    def clashes(better: Boxes, block: Boxes) -> Bool[Array, "better block"]:
        return clash(_take(better, (..., None)), block)

    def next_block(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, chosen, count = state
        indices = lax.dynamic_slice_in_dim(order, first, size)
        block = _take(boxes, indices)

        def drop_suppressed(turn: Array, alive: Array) -> Array:
            # Past the last survivor, it is repeated.
            survivors = _take(boxes, chosen[jnp.minimum(earlier + turn * size + lane, count - 1)])
            return alive & ~clashes(survivors, block).any(0)

        turns = (count - earlier + size - 1) // size
        alive = lax.fori_loop(0, turns, drop_suppressed, first + lane < candidates)
        alive = _settle(alive, clashes(block, block) & (lane[:, None] < lane))
        slot = jnp.where(alive, count + alive.cumsum(dtype=jnp.int32) - 1, slots + lane)
        chosen = chosen.at[slot].set(indices, mode="drop", unique_indices=True)
        return first + size, chosen, count + alive.sum(dtype=jnp.int32)

    state = (jnp.zeros_like(earlier), chosen, earlier)
    return lax.while_loop(lambda s: (s[0] < candidates) & (s[2] < slots), next_block, state)[1]


_blocks_on_device = functools.partial(_blocks, size=DEVICE_BLOCK, sort=_best_first)


def _settle(alive: Bool[Array, " box"], beats: Bool[Array, "box box"]) -> Bool[Array, " box"]:
    """Those of `alive` that no survivor beats. Each round settles at least one more box."""

    def revise(state: tuple[Array, Array]) -> tuple[Array, Array]:
        survivors = alive & ~(beats & state[0][:, None]).any(0)
        return survivors, (survivors != state[0]).any()

    return lax.while_loop(lambda state: state[1], revise, (alive, alive.any()))[0]
