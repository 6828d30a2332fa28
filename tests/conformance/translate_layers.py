"""ccv's layer constructors in ccvjax's terms.

Each function is named after a constructor, takes a `Call` and all the constructor's arguments,
and returns ccv's outputs. Parameters are rearranged inside the differentiated function, so their
gradients come back in ccv's layout.
"""

import math

import jax.numpy as jnp

from ccvjax import layers as L
from tests.conformance.cases import DATATYPES, batched

# The constructors whose arguments are enough to make the layer, and whose tensors need no change.
DIRECT = {
    "add": L.Add,
    "all_to_all": L.AllToAll,
    "argmax": L.Argmax,
    "argmin": L.Argmin,
    "chunk": L.Chunk,
    "clamp": L.Clamp,
    "cmul": L.Cmul,
    "concat": L.Concat,
    "contiguous": L.Contiguous,
    "copy": L.Copy,
    "cos": L.Cos,
    "debug": lambda **_: L.Debug(lambda *inputs: None),
    "div": L.Div,
    "dropout": lambda p, entirety: L.Dropout(p, bool(entirety)),
    "exp": L.Exp,
    "extract": L.Extract,
    "gated_delta": L.GatedDelta,
    "gelu": L.GELU,
    "hyper_connection": lambda operation, **rest: L.HyperConnection(
        operation=("split", "reduce", "expand")[operation], **rest
    ),
    "identity": L.Identity,
    "index_select": L.IndexSelect,
    "leaky_relu": L.LeakyReLU,
    "log": L.Log,
    "masked_fill": L.MaskedFill,
    "matmul": lambda transpose_a, transpose_b, flags: L.Matmul(
        len(set(transpose_a)) == 2, len(set(transpose_b)) == 2
    ),
    "max": L.Max,
    "min": L.Min,
    "move": L.Move,
    "mul": L.Mul,
    "pad": lambda type, begin, end: L.Pad(begin, end, ("constant", "edge", "reflect")[type]),
    "partition": lambda kth, along_axis, descending: L.Partition(kth, along_axis, bool(descending)),
    "permute": lambda index: L.Permute(index),
    "pow": L.Pow,
    "reduce_max": L.ReduceMax,
    "reduce_mean": L.ReduceMean,
    "reduce_min": L.ReduceMin,
    "reduce_norm2": L.ReduceNorm2,
    "reduce_sum": L.ReduceSum,
    "relu": L.ReLU,
    "rotate_half": L.RotateHalf,
    "scalar_mul": L.ScalarMul,
    "scatter_add": L.ScatterAdd,
    "send": L.Send,
    "set": L.Set,
    "sigmoid": L.Sigmoid,
    "sin": L.Sin,
    "softplus": L.Softplus,
    "sort": lambda along_axis, descending: L.Sort(along_axis, descending),
    "sqrt": L.Sqrt,
    "sum": L.Sum,
    "swish": L.Swish,
    "swish_mul": L.SwishMul,
    "tanh": L.Tanh,
    "transpose": L.Transpose,
    "unique_consecutive": L.UniqueConsecutive,
    "walsh_hadamard_transform": L.WalshHadamardTransform,
}


def reshape(call, format, dim, ofs, stride):
    strides = stride[: len(dim)] if stride and stride[0] else None
    whole = -1 in dim or math.prod(dim) == call.inputs[0].size
    offset = None if whole and not any(ofs) else [*ofs, *[0] * len(dim)][: len(dim)]
    return call.run(L.Reshape(dim, offset, strides))


def flatten(call):
    (x,) = call.inputs
    return call.run(L.Flatten(), x[None] if x.ndim == 3 else x)


def softmax(call):
    return call.run(L.Softmax(tuple(range(1, call.inputs[0].ndim)) or 0))


def dense(call, count, no_bias, flags):
    params = call.named("kernel", "bias", kernel=jnp.transpose)
    return call.run(L.Dense(count, not no_bias), params=params)


def embedding(call, datatype, vocab_size, embed_size):
    if jnp.issubdtype(call.inputs[0].dtype, jnp.floating):
        return call.run(L.IndexSelect(), *call.params, *call.inputs)
    layer = L.Embedding(vocab_size, embed_size, param_dtype=DATATYPES[datatype])
    return call.run(layer, params=call.named("embedding"))


def _per_axis(values, axes, unset):
    """One value for each spatial axis, where a missing one or 0 means `unset`."""
    return tuple(value or unset for value in [*values, *[0] * axes][:axes])


def _window(hint, axes):
    begin, end = (_per_axis(hint["border"][side], axes, 0) for side in ("begin", "end"))
    strides = _per_axis(hint["stride"], axes, 1)
    return {"strides": strides, "padding": tuple(zip(begin, end, strict=True))}


def _convolve(call, kind, order, filters, kdim, dilation, no_bias, hint, format, **options):
    """`order` puts the weight's first axis and its channel axis behind its window."""
    channels = 1 if (call.format, "NCHW", "NHWC")[format] == "NCHW" else -1
    params = call.named("kernel", "bias", kernel=lambda w: jnp.moveaxis(w, (0, channels), order))
    layer = kind(
        filters,
        tuple(kdim),
        dilation=_per_axis(dilation, len(kdim), 1),
        use_bias=not no_bias,
        format=call.format,
        **_window(hint, len(kdim)),
        **options,
    )
    return batched(lambda x: call.run(layer, x, params=params), *call.inputs, len(kdim) + 2)


def convolution(call, **arguments):
    return _convolve(call, L.Conv, (-1, -2), **arguments)


def convolution_transpose(call, **arguments):
    return _convolve(call, L.ConvTranspose, (-2, -1), **arguments)


def _pool(call, kind, kdim, hint):
    window = tuple(kdim[:2]) if any(kdim[:2]) else None
    layer = kind(window, format=call.format, **_window(hint, 2))
    return batched(lambda x: call.run(layer, x), *call.inputs)


def max_pool(call, kdim, hint):
    return _pool(call, L.MaxPool, kdim, hint)


def average_pool(call, kdim, hint):
    return _pool(call, L.AvgPool, kdim, hint)


def upsample(call, type, width_scale, height_scale, align_corners):
    (x,) = call.inputs
    method, scale = ("nearest", "bilinear")[type], (height_scale, width_scale)
    format = "NCHW" if x.ndim == 2 else call.format
    layer = L.Upsample(scale, method, bool(align_corners), format=format)
    return batched(lambda x: batched(lambda x: call.run(layer, x), x), x, 3)


def batch_norm(call, momentum, epsilon):
    (x,) = call.inputs
    mean, var = call.state
    y, changed = L.BatchNorm(momentum, epsilon, format=call.format).apply(
        {"params": call.named("scale", "bias"), "batch_stats": {"mean": mean, "var": var}},
        x[None] if x.ndim in (1, 3) else x,
        train=not call.case["is_test"],
        mutable=["batch_stats"],
    )
    call.state = [changed["batch_stats"][name] for name in ("mean", "var")]
    return y.reshape(x.shape)


def _norm_over_axes(kind):
    def translate(call, epsilon, axis, elementwise_affine, **options):
        def squeeze(value):
            return value.reshape([value.shape[i] for i in sorted(axis)])

        layer = kind(epsilon, tuple(axis), bool(elementwise_affine), **options)
        return call.run(layer, params=call.named("scale", "bias", scale=squeeze, bias=squeeze))

    return translate


layer_norm = _norm_over_axes(L.LayerNorm)
rmsnorm = _norm_over_axes(L.RMSNorm)
rmsnorm_cmul = _norm_over_axes(L.RMSNormCmul)
rmsnorm_gated = _norm_over_axes(L.RMSNormGated)


def group_norm(call, group_axis, groups, epsilon, reduce_axis, elementwise_affine):
    layer = L.GroupNorm(groups, epsilon, group_axis, tuple(reduce_axis), bool(elementwise_affine))
    return call.run(layer, params=call.named("scale", "bias", scale=jnp.ravel, bias=jnp.ravel))


def scaled_dot_product_attention(
    call,
    scale,
    is_causal,
    has_attn_mask,
    is_varlen,
    max_seqlen_q,
    max_seqlen_kv,
    flags,
    attention_sinks,
    sliding_window,
    fused_unify_head_weights,
    no_bias,
):
    q, k, v, *extra = call.inputs
    options = {}
    if has_attn_mask:
        # On the CPU, the first of a mask's three axes is the heads.
        options["mask"] = extra[0][None] if (extra[0].ndim, q.ndim) == (3, 4) else extra[0]
    if is_varlen:
        options["offsets"] = tuple(extra[:2])
    if attention_sinks:
        options["sinks"] = jnp.broadcast_to(extra[-1].ravel(), q.shape[2:-1] or 1)
    layer = L.Attention(
        scale, bool(is_causal), sliding_window or None, bool(fused_unify_head_weights), not no_bias
    )
    params = call.named("kernel", "bias", kernel=jnp.transpose)
    return call.run(layer, q, k, v, params=params, **options)


def lstm(call, masked, bias, batch_first, bidirectional, **options):
    params = {}
    for name, value in zip(call.case["param_names"], call.params, strict=True):
        kind, owner = name.split("_", 1)
        params.setdefault(owner, {})["kernel" if kind == "weight" else "bias"] = value.T
    flags = {"use_bias": bias, "batch_first": batch_first, "bidirectional": bidirectional}
    layer = L.LSTM(**{name: bool(flag) for name, flag in flags.items()}, **options)
    return call.run(layer, *call.inputs[: 1 + masked], params=params)


def _runs(indices, counts):
    """ccv skips a run that is empty or has any negative expert. ccvjax's padding is −1 alone."""
    return jnp.where((indices < 0) | (counts == 0), -1, indices), counts


def segmented_dense(call, segments, count, no_bias, flags):
    x, indices, counts = call.inputs
    params = call.named("kernel", "bias", kernel=jnp.matrix_transpose)
    layer = L.SegmentedDense(segments, count, not no_bias)
    return call.run(layer, x, *_runs(indices, counts), params=params)


def segmented_swiglu(call, segments, count, clamp):
    x, indices, counts, route_weights = call.inputs
    gate, up = call.params
    layer = L.SegmentedSwiGLU(segments, count, clamp if clamp > 1e-6 else None)
    inputs = jnp.atleast_2d(x), *_runs(indices, counts), route_weights.ravel()
    return call.run(layer, *inputs, params={"gate_kernel": gate.mT, "up_kernel": up.mT})


def datatype_conversion(call, datatype, ref_to_last):
    return call.run(L.Cast() if ref_to_last else L.Cast(DATATYPES[datatype]))


def parameter(call, params, init_bound):
    layer = L.Parameter(params["dim"], init_bound, DATATYPES[params["datatype"]])
    return call.run(layer, params=call.named("value"))


def scalar(call, type, format, datatype, value):
    return call.run(L.Scalar(value, dtype=DATATYPES.get(datatype)))


def variable(call, params):
    return call.run(L.Variable(params["dim"], dtype=DATATYPES[params["datatype"]]))
