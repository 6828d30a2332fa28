"""Smaller forms of saved activations: `memory_reduction` and `memory_compression`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives
from jaxtyping import Array

from ccvjax.compiler.ordering import Ordering
from ccvjax.compiler.recomputation import POLICIES, Keep
from ccvjax.compiler.residuals import Packed
from ccvjax.compiler.traces import Stretches, Trace, has_products, is_loop, nested, variables
from ccvjax.ops.arrays import is_float
from ccvjax.ops.lssc import lssc_compress, lssc_decompress
from ccvjax.ops.pointwise import relu

_BLOCK = 4


def lossless(ordering: Ordering, trace: Trace) -> Stretches:
    """A ReLU saves one bit for each value, and a widened array is saved in its original type."""
    ordering = ordering.within(trace)
    originals = {
        eqn.outvars[0]: eqn.invars[0].aval.dtype for eqn in trace.eqns if _widens_exactly(eqn)
    }
    for index, eqn in enumerate(trace.eqns):
        span = index, index + 1
        active = trace.active(*span)
        if _is_relu(eqn) and any(active) and trace.outputs(*span):
            yield *span, ordering.in_order(lambda x: [_relu(x)], active, _as_bits)
        elif (
            originals.keys() & variables(eqn.invars)
            and originals.keys() & trace.saved_by(index).variables
        ):
            types = [originals.get(v) for v in trace.inputs(*span)]
            yield *span, ordering.in_order(trace.stretch(*span), active, _narrowing(types))


def _widens_exactly(eqn: Any) -> bool:
    if eqn.primitive is not primitives.convert_element_type_p:
        return False
    (narrow,), (wide,) = eqn.invars, eqn.outvars
    return narrow.aval.ndim and narrow.aval.dtype.itemsize <= 2 and wide.aval.dtype == jnp.float32


def _narrowing(types: list[Any]) -> Callable[[Array, int | None], Any]:
    def pack(x: Array, position: int | None) -> Any:
        if position is None or types[position] is None:
            return x
        return Packed(x.astype(types[position]), lambda narrow: narrow.astype(jnp.float32))

    return pack


def _is_relu(eqn: JaxprEqn) -> bool:
    """`jax.nn.relu` or ours, also under another rule for its gradient."""
    inner = [inner for body in jaxprs_in_params(eqn.params) for inner in body.eqns]
    is_wrapper = eqn.primitive is primitives.custom_jvp_call_p and len(inner) == 1
    names = "relu", "_selecting_relu"
    return is_wrapper and (inner[0].params.get("name") in names or _is_relu(inner[0]))


_relu = jax.custom_vjp(lambda x: relu(x))
_relu.defvjp(lambda x: (relu(x), x > 0), lambda mask, g: (jnp.where(mask, g, 0),))


def _as_bits(mask: Array, _: int | None) -> Any:
    if not mask.ndim:
        return mask
    count = mask.shape[-1]
    return Packed(jnp.packbits(mask, -1), lambda bits: jnp.unpackbits(bits, -1, count).astype(bool))


def lossy(ordering: Ordering, in_convolution: Callable[[str], bool], trace: Trace) -> Stretches:
    """Each convolution saves only its input and output, coded.

    The layers around it are recomputed from the decoded values. Decoding what they saved
    themselves would go wrong: a maximum would no longer equal any value in its window.
    """

    def is_convolution(eqn: JaxprEqn) -> bool:
        if is_loop(eqn) or not has_products([eqn]) or not any(map(_is_image, eqn.outvars)):
            return False
        return any(in_convolution(scope) for _, _, scope in nested(eqn))

    def end_after(index: int, following: int) -> int:
        between = range(index, following)
        if following < len(trace.eqns) and is_convolution(trace.eqns[following]):
            return 1 + min(between, key=trace.crossing.__getitem__)
        on_images = (i for i in between if any(map(_is_image, trace.eqns[i].invars)))
        return 1 + max(on_images, default=index)

    costly = [i for i, eqn in enumerate(trace.eqns) if is_loop(eqn) or has_products([eqn])]
    ends = [end_after(*pair) for pair in itertools.pairwise([*costly, len(trace.eqns)])]
    for index, start, stop in zip(costly, [0, *ends], ends, strict=False):
        if is_convolution(trace.eqns[index]) and any(active := trace.active(start, stop)):
            rows = next(filter(_is_image, trace.eqns[index].outvars)).aval.shape[0]
            exact = [trace.is_held_anyway(v) for v in trace.inputs(start, stop)]
            run = jax.checkpoint(trace.stretch(start, stop), policy=POLICIES[Keep.PRODUCTS])
            yield start, stop, ordering.within(trace).in_order(run, active, _coding(rows, exact))


def _is_image(x: Any) -> bool:
    x = getattr(x, "aval", x)
    return is_float(x) and x.ndim == 4 and min(x.shape[1:3]) >= _BLOCK


def _coding(rows: int, exact: list[bool]) -> Callable[[Array, int | None], Any]:
    def pack(x: Array, position: int | None) -> Any:
        if not _is_image(x) or len(x) != rows or (position is not None and exact[position]):
            return x
        shape, dtype = x.shape, x.dtype
        # float16 would overflow on values that float32 holds.
        codec: dict[str, Any] = {
            "format": "NHWC",
            "dtype": dtype if dtype == jnp.float16 else jnp.bfloat16,
        }
        words = lssc_compress(x, **codec)
        return Packed(words, lambda words: lssc_decompress(words, shape, **codec).astype(dtype))

    return pack
