"""Layers with one kernel for each expert."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ccvjax.layers.base import Layer, fan_in_uniform, uniform
from ccvjax.layers.reporting import add_loss
from ccvjax.ops.arrays import as_array, describe, widen
from ccvjax.ops.segmented.choices import count_choices, likeliest
from ccvjax.ops.segmented.entry import checked_clamp, segmented_matmul, segmented_swiglu
from ccvjax.ops.segmented.routing import run_experts
from ccvjax.ops.sharding import per_device

__all__ = ["MixtureOfExperts", "SegmentedDense", "SegmentedSwiGLU"]


def _width(x: Array) -> int:
    if x.ndim == 0:
        raise ValueError("The input needs at least one axis, the features.")
    return x.shape[-1]


def _kernels(layer: Layer, name: str, shape: tuple[int, int, int], like: Array) -> Array:
    return layer.weight(name, fan_in_uniform(shape[1]), shape).astype(like.dtype)


class SegmentedDense(Layer):
    """`x[r] @ kernel[e] + bias[e]` for each row r in a run of expert e.

    The inputs are `(x, indices, counts)`: run s is the next `counts[s]` rows, and its expert is
    `indices[s]`, or s if `indices` is None. `ops.segmented_matmul` has the rules for padding.
    The kernel is `[segments, inputs, features]` and starts uniform on ±√(6 / inputs); ccv takes
    that bound from the features by mistake.
    """

    segments: int
    features: int
    use_bias: bool = True

    def check(self) -> None:
        self.require_positive("segments", "features")

    def forward(
        self,
        x: Float[Array, "rows inputs"],
        indices: Int[Array, " runs"] | None,
        counts: Int[Array, " runs"],
    ) -> Float[Array, "rows features"]:
        x = self.cast(x)
        kernels = _kernels(self, "kernel", (self.segments, _width(x), self.features), x)
        shape = (self.segments, self.features)
        biases = self.weight("bias", nn.initializers.zeros, shape) if self.use_bias else None
        return segmented_matmul(x, kernels, counts, indices=indices, biases=biases)


class SegmentedSwiGLU(Layer):
    """`route_weights[r] · u · g · σ(g)` for each row r in a run of expert e.

    Here `g = x[r] @ gate_kernel[e]` and `u = x[r] @ up_kernel[e]`. A `clamp` above 0 bounds g from
    above and u on both sides. The inputs are `(x, indices, counts, route_weights)`, with runs as
    in `SegmentedDense`. A single row of `x` serves all rows. There is no bias and no down
    projection. Unlike in ccv, the counts may leave rows over, which give 0.
    """

    segments: int
    features: int
    clamp: float | None = None

    # The route weights stay in float32.
    converts_inputs = False

    def check(self) -> None:
        self.require_positive("segments", "features")
        checked_clamp(self.clamp)

    def forward(
        self,
        x: Float[Array, "#rows inputs"],
        indices: Int[Array, " runs"] | None,
        counts: Int[Array, " runs"],
        route_weights: Float[Array, " rows"] | None = None,
    ) -> Float[Array, "rows features"]:
        x = self.cast(x)
        shape = (self.segments, _width(x), self.features)
        gate, up = (_kernels(self, name, shape, x) for name in ("gate_kernel", "up_kernel"))
        return segmented_swiglu(
            x, gate, up, counts, indices=indices, route_weights=route_weights, clamp=self.clamp
        )


class MixtureOfExperts(Layer):
    """Sends each token to the `top_k` likeliest of several SwiGLU networks. None is dropped.

    With `p = softmax(x @ router)`, computed in float32, the output is the sum over the chosen
    experts e of `p[e] · (silu(x @ gate_kernel[e]) · (x @ up_kernel[e])) @ down_kernel[e]`.
    `renormalize=True` scales the chosen `p` to sum to 1, as Mixtral and Qwen3-MoE do. `clamp` is
    that of `SegmentedSwiGLU`.

    The layer adds the loss "balance", `balance_weight · experts · Σₑ share[e] · mean(p[e])`, where
    `share[e]` is the fraction of all choices that went to e. Even routing gives `balance_weight`.
    Tokens where `mask` is False give 0, cost no expert's time and count for nothing in that loss.
    """

    experts: int
    hidden_features: int
    top_k: int = 2
    renormalize: bool = False
    balance_weight: float = 0.01
    clamp: float | None = None

    def check(self) -> None:
        self.require_positive("experts", "hidden_features", "top_k")
        self.require(self.top_k <= self.experts, "top_k", f"at most the {self.experts} experts")
        self.require(self.balance_weight >= 0, "balance_weight", "0 or more")
        checked_clamp(self.clamp)

    def forward(
        self, x: Float[Array, "*batch width"], mask: Bool[Array, "*batch"] | None = None
    ) -> Float[Array, "*batch width"]:
        x = self.cast(x)
        width = _width(x)
        router = self.weight("router", uniform(max(width, 1) ** -0.5), (width, self.experts))
        widening = (self.experts, width, self.hidden_features)
        kernels = (
            _kernels(self, "gate_kernel", widening, x),
            _kernels(self, "up_kernel", widening, x),
            _kernels(self, "down_kernel", (self.experts, self.hidden_features, width), x),
        )
        if mask is not None:
            mask = as_array(mask)
            if mask.shape != x.shape[:-1] or mask.dtype != bool:
                raise ValueError(
                    f"mask must be bool{list(x.shape[:-1])}, True for each real token, "
                    f"got {describe(mask)}."
                )
            mask = mask.reshape(-1, 1)

        def route(
            tokens: Array, mask: Array | None, router: Array, kernels: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            tokens = tokens if mask is None else jnp.where(mask, tokens, 0)
            probabilities = jax.nn.softmax(widen(tokens) @ router)
            weights, chosen = likeliest(probabilities, self.top_k)
            if self.renormalize:
                weights /= weights.sum(-1, keepdims=True)
            if mask is not None:
                probabilities = jnp.where(mask, probabilities, 0)
                chosen = jnp.where(mask, chosen, self.experts)
            y = run_experts(tokens, chosen, weights, *kernels, self.clamp)
            return y, probabilities, chosen

        tokens = x.reshape(math.prod(x.shape[:-1]), width)
        y, probabilities, chosen = per_device(route, (True, True, False, False))(
            tokens, mask, router, kernels
        )
        if self.balance_weight:
            counts = count_choices(chosen, self.experts)
            share = counts / jnp.maximum(counts.sum(), 1)
            by_token = self.balance_weight * self.experts * (probabilities * share).sum(-1)
            add_loss("balance", by_token if mask is None else (by_token, mask[:, 0]))
        return y.reshape(x.shape)
