"""The checked entry of `linear_cross_entropy`, and its reference."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.ops.arrays import as_array, as_float, describe
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.ops.head.accelerated import LongChunks, OnHopper
from ccvjax.ops.head.chunked import Chunked
from ccvjax.ops.labels import class_ids, marked
from ccvjax.ops.products import wide_matmul
from ccvjax.ops.sharding import per_device
from ccvjax.pallas.requirements import product_obstacle

__all__ = ["linear_cross_entropy"]

# Fewer logits than this stay in the cache, where holding them costs nothing.
_MANY_LOGITS = 2**21
_MANY_CLASSES = 512


def linear_cross_entropy(
    hidden: Float[Array, "*batch features"],
    kernel: Float[Array, "features classes"],
    labels: Int[Array, "*batch"],
    *,
    bias: Float[Array, " classes"] | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = -100,
    backend: str | None = None,
) -> Float[Array, "*batch"]:
    """The softmax cross-entropy of `hidden @ kernel + bias` for each row, in at least float32.

    Large logits exist only a chunk of rows at a time, in both passes. On a GPU a chunk takes up
    to 512 MiB, and XLA's product is rounded to the type of `hidden`, as that of `Dense` is. A
    row labelled `ignore_index` gives 0. Another label outside the classes raises, or under `jit`
    gives NaN.
    """
    hidden, kernel = as_float(hidden), as_float(kernel)
    bias = None if bias is None else as_float(bias)
    if kernel.ndim != 2 or hidden.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"hidden [..., K] needs a kernel [K, classes], got {describe((hidden, kernel))}."
        )
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise ValueError(f"The kernel {describe(kernel)} cannot take a bias {describe(bias)}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}.")
    ids, valid, counted = class_ids(labels, kernel.shape[1], ignore_index)
    if ids.shape != hidden.shape[:-1]:
        raise ValueError(
            f"hidden {describe(hidden)} needs labels of shape {list(hidden.shape[:-1])}, "
            f"got {describe(as_array(labels))}."
        )
    head = Head(hidden, kernel, bias, ids, counted, label_smoothing)
    return marked(head.losses(backend), valid, counted)


def has_many_logits(hidden: Array, kernel: Array) -> bool:
    classes = kernel.shape[1]
    return classes >= _MANY_CLASSES and math.prod(hidden.shape[:-1]) * classes >= _MANY_LOGITS


class Head:
    """A head's checked arguments. Rows that are not `counted` reach no result or gradient.

    `is_table` says that the kernel lies in memory with a row for each class.
    """

    def __init__(
        self,
        hidden: Array,
        kernel: Array,
        bias: Any,
        ids: Array,
        counted: Array,
        smoothing: float,
        is_table: bool = False,
    ) -> None:
        self._shape = ids.shape
        hidden = jnp.where(counted[..., None], hidden, 0)
        self._args = (jnp.atleast_2d(hidden), kernel, bias, jnp.atleast_1d(ids))
        self._smoothing, self._settings = smoothing, (kernel.shape[1], smoothing, is_table)
        self._reference = functools.partial(_reference, smoothing=smoothing)

    def losses(self, backend: str | None = None) -> Array:
        def tuned(passes: Chunked) -> Any:
            def backward(args: Any, _: Any, weights: Array) -> Any:
                hidden, kernel, bias, ids = args
                return *passes.losses_and_gradients(hidden, kernel, bias, ids, weights)[1], None

            return with_gradient(
                self._reference, lambda *args: (passes.losses(*args), None), backward
            )

        return self._dispatch(tuned, self._reference, (), backend).reshape(self._shape)

    def weighted_sum(self, weights: Array) -> Array:
        """`Σ weights · losses`. Known weights let the gradient be computed along with the value,
        which saves a second product for the logits."""

        def total(losses: Array, weights: Array) -> Array:
            return (jnp.where(weights == 0, 0, losses) * weights).sum()[None]

        def reference(*args: Any) -> Array:
            return total(self._reference(*args[:-1]), args[-1])

        def backward(_: Any, gradients: Any, scale: Array) -> Any:
            return jax.tree.map(lambda g: g * scale[0], gradients)

        def tuned(passes: Chunked) -> Any:
            def inference(*args: Any) -> Array:
                return total(passes.losses(*args[:-1]), args[-1])

            def forward(*args: Any) -> tuple[Array, Any]:
                losses, gradients = passes.losses_and_gradients(*args)
                return total(losses, args[-1]), (*gradients, None, losses)

            return with_gradient(reference, forward, backward, inference)

        return self._dispatch(tuned, reference, (jnp.atleast_1d(weights),), None).sum()

    def _dispatch(self, tuned: Any, reference: Any, weights: Any, backend: str | None) -> Array:
        hidden, kernel, _, ids = self._args
        small = None if has_many_logits(hidden, kernel) else "the logits are few"
        on_hopper = OnHopper(*self._settings, context.current().interpret)
        # A chunk is padded to whole groups of rows.
        obstacle = product_obstacle(hidden.dtype, 16 * ids.size, len(kernel))
        if self._smoothing or hidden.dtype != jnp.bfloat16:
            obstacle = "it needs bfloat16, and no label smoothing"
        lowerings = [
            Lowering("pallas", "Hopper kernel", tuned(on_hopper), "cuda", obstacle, slower=small),
            Lowering("xla", "row chunks", tuned(_chunked(*self._settings)), slower=small),
            Lowering("reference", "whole logits", reference),
        ]
        batched = (True, False, False, True, *[True] * len(weights))
        args = (*self._args, *weights)
        return dispatch("linear_cross_entropy", lowerings, args, backend=backend, batched=batched)


def best_classes(hidden: Array, kernel: Array, bias: Array | None) -> Array:
    """The first class with the highest logit in each row, or −1 where one is NaN."""
    passes = _chunked(kernel.shape[1], 0.0, False)
    return per_device(passes.best_classes, (True, False, False))(hidden, kernel, bias)


def _chunked(classes: int, smoothing: float, is_table: bool) -> Chunked:
    on_cpu = context.platform() == "cpu"
    return Chunked(classes, smoothing) if on_cpu else LongChunks(classes, smoothing, is_table)


def _reference(hidden: Array, kernel: Array, bias: Any, ids: Array, smoothing: float) -> Array:
    log_p = jax.nn.log_softmax(wide_matmul(hidden, kernel) + (0 if bias is None else bias))
    losses = -jnp.take_along_axis(log_p, ids[..., None], -1)[..., 0]
    return (1 - smoothing) * losses - smoothing * log_p.mean(-1) if smoothing else losses
