"""Strided views of an array's elements in row-major order."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def strided_view(x: Array, shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
    """`y[i] = x.ravel()[start + Σₖ iₖ · strides[k]]`.

    Where each axis fits inside one step of the next larger one, this takes only slices, so that
    the gradient is a pad. A view that overlaps itself is a gather.
    """
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if start + reach >= x.size:
        raise ValueError(
            f"The view {list(shape)} with strides {list(strides)}, from element {start}, needs "
            f"{start + reach + 1} elements, got {x.size}."
        )
    order = sorted((k for k, size in enumerate(shape) if size > 1), key=lambda k: -strides[k])
    view, position = x.ravel(), start
    for axis in order:
        size, stride = shape[axis], strides[axis]
        reach -= (size - 1) * stride
        if stride == 0 or position % stride + reach >= stride:
            steps = jnp.indices(shape, sparse=True)
            return x.ravel()[sum((i * s for i, s in zip(steps, strides, strict=True)), start)]
        skipped, position = divmod(position, stride)
        view = view[..., skipped * stride : (skipped + size) * stride]
        # The last step may end before its stride is used up.
        view = jnp.pad(view, [(0, 0)] * (view.ndim - 1) + [(0, size * stride - view.shape[-1])])
        view = view.reshape(*view.shape[:-1], size, stride)
    return view[..., position].transpose(np.argsort(order).tolist()).reshape(shape)
