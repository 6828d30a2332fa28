"""ccv's commands in ccvjax's terms: detection, compression, losses and optimizers.

The functions are as in `translate_layers`. ccvjax has no form of its own for most optimizers, so
the optax calls here are the ones that docs/from-ccv.md gives.
"""

import math

import jax.numpy as jnp
import optax

import ccvjax as cx
from ccvjax import layers as L
from ccvjax import ops


def roi_align(call, rows, cols):
    features, boxes = call.inputs
    layer = L.ROIAlign((rows, cols), format=call.format)
    pooled = call.run(layer, features if features.ndim == 4 else features[None], boxes)
    return pooled[0] if features.ndim == 3 and len(pooled) == 1 else pooled


def torchvision_roi_align(call, output_size, spatial_scale, sampling_ratio, aligned):
    features, rows = call.inputs
    pooled = ops.roi_align(
        jnp.moveaxis(features, 1, -1),
        rows[:, 1:],
        output_size,
        image_index=rows[:, 0].astype(jnp.int32),
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio if sampling_ratio > 0 else None,
        aligned=bool(aligned),
    )
    return jnp.moveaxis(pooled, -1, 1)


def nms(call, iou_threshold):
    return call.run(L.NMS(iou_threshold))


def lssc_compress(call):
    return ops.lssc_compress(*call.inputs)


def lssc_decompress(call, dim):
    return ops.lssc_decompress(*call.inputs, dim)


def _rows(call):
    """The prediction and the target, one row a sample."""
    prediction, target = call.inputs
    samples = len(prediction) if prediction.ndim > 1 else 1
    return prediction.reshape(samples, -1), target.reshape(samples, -1)


def _class_loss(call, loss, trim0, trim1):
    scores, target = _rows(call)
    classes, smoothing = scores.shape[1], 0.0
    if target.shape[1] == 1:
        target = (target[:, 0] + 0.5).astype(jnp.int32)
        if math.isclose(trim1 + (classes - 1) * trim0, 1, rel_tol=1e-6) and 0 <= trim0 <= trim1:
            smoothing = min(classes * trim0, 1)
        else:
            target = jnp.where(target[:, None] == jnp.arange(classes), trim1, trim0)
    values, _ = loss(scores, target, label_smoothing=smoothing)
    return values


def categorical_crossentropy(call, trim0, trim1):
    return _class_loss(call, cx.losses.categorical_cross_entropy, trim0, trim1)


def softmax_crossentropy(call, trim0, trim1):
    probabilities = call.run(L.Softmax(), _rows(call)[0]).reshape(call.inputs[0].shape)
    return _class_loss(call, cx.losses.softmax_cross_entropy, trim0, trim1), probabilities


def binary_crossentropy(call, pos_weight):
    return cx.losses.binary_cross_entropy(*_rows(call), pos_weight).sum(-1)


def sigmoid_binary_crossentropy(call, pos_weight):
    values = cx.losses.sigmoid_binary_cross_entropy(*_rows(call), pos_weight)
    return values.sum(-1), call.run(L.Sigmoid(), call.inputs[0])


def mse(call, reduce_op):
    return cx.losses.mse(*_rows(call), reduce=("mean", "sum")[reduce_op])


def smooth_l1(call, beta):
    return cx.losses.smooth_l1(*_rows(call), beta, per_row=True)


def _optimize(call, optimizer, scale, state_names, step=1):
    """The parameter after each step. `state_names` are optax's for ccv's state, in ccv's order."""
    (weights,) = call.params
    optimizer = optax.chain(optax.scale(scale), optimizer)
    start = dict(zip(state_names, call.state, strict=False))
    if step != 1:
        start["count"] = jnp.int32(step - 1)
    state = optax.tree.set(optimizer.init(weights), **start)
    history = []
    for gradient in call.inputs:
        update, state = optimizer.update(gradient, state, weights)
        weights = optax.apply_updates(weights, update)
        history.append(weights)
    call.state = [optax.tree.get(state, name) for name in state_names]
    return history


def sgd(call, nesterov, rate, scale, decay, momentum, dampening):
    optimizer = cx.optimizers.sgd(
        rate, momentum, dampening=dampening, weight_decay=decay, nesterov=bool(nesterov)
    )
    return _optimize(call, optimizer, scale, ["trace"])


def _moments(amsgrad):
    return ["mu", "nu", "nu_max"] if amsgrad else ["mu", "nu"]


def adam(call, step, rate, scale, beta1, beta2, decay, epsilon, amsgrad):
    update = (optax.amsgrad if amsgrad else optax.adam)(rate, beta1, beta2, epsilon)
    optimizer = optax.chain(optax.add_decayed_weights(decay), update)
    return _optimize(call, optimizer, scale, _moments(amsgrad), step)


def adamw(call, step, rate, scale, beta1, beta2, decay, epsilon, amsgrad):
    optimizer = optax.adamw(rate, beta1, beta2, epsilon, weight_decay=decay)
    if amsgrad:
        optimizer = optax.chain(
            optax.scale_by_amsgrad(beta1, beta2, epsilon),
            optax.add_decayed_weights(decay),
            optax.scale_by_learning_rate(rate),
        )
    return _optimize(call, optimizer, scale, _moments(amsgrad), step)


def rmsprop(call, rate, scale, decay, alpha, momentum, epsilon):
    optimizer = optax.chain(
        optax.add_decayed_weights(decay),
        optax.scale_by_rms(alpha, epsilon, eps_in_sqrt=False),
        optax.sgd(rate, momentum),
    )
    return _optimize(call, optimizer, scale, ["trace", "nu"])


def lamb(call, step, rate, scale, beta1, beta2, decay, epsilon):
    optimizer = optax.lamb(rate, beta1, beta2, epsilon, weight_decay=decay)
    return _optimize(call, optimizer, scale, ["mu", "nu"], step)
