"""Rotary position embeddings, and the ways to stretch them over a longer context."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ccvjax import layers as L

SCALINGS = ("linear", "llama3", "yarn")


class Rotation(NamedTuple):
    cos: Float[Array, "#batch length 1 turned"]
    sin: Float[Array, "#batch length 1 turned"]

    def __call__(self, x: Float[Array, "batch length head size"]) -> Array:
        turned, rest = jnp.split(x, self.cos.shape[-1:], axis=-1)
        turned = turned * self.cos + L.RotateHalf()(turned) * self.sin
        return jnp.concatenate([turned.astype(x.dtype), rest], axis=-1)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns the pair `(x[i], x[i + n/2])` by `position · base^(−2i/n)`.

    Here n is the first `fraction` of a head's features; the rest stay as they are.

    A `scaling` slows the turns down by `factor`. "linear" slows all pairs. "llama3" and "yarn" slow
    those that make fewer than `turns[0]` turns in the `trained_length`, keep those that make more
    than `turns[1]`, and blend the rest: by their turns, or for "yarn" by their index. The rotated
    features are multiplied by `gain`.
    """

    base: float = 10_000.0
    fraction: float = 1.0
    scaling: str | None = None
    factor: float = 1.0
    trained_length: int | None = None
    turns: tuple[float, float] = (1.0, 4.0)
    gain: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "turns", tuple(self.turns))
        needs = {
            "a base above 1": self.base > 1,
            "a fraction in (0, 1]": 0 < self.fraction <= 1,
            f"a scaling in {SCALINGS}, or None": self.scaling in (None, *SCALINGS),
            "a positive factor": self.factor > 0,
            "a scaling for its factor": self.scaling or self.factor == 1,
            "a trained_length for this scaling": self.scaling in (None, "linear")
            or self.trained_length,
            "two rising, positive numbers of turns": 0 < self.turns[0] < self.turns[1],
        }
        if unmet := [need for need, met in needs.items() if not met]:
            raise ValueError(f"Rotary needs {unmet[0]}, got {self}.")

    def rotation(self, positions: Int[Array, "#batch length"], head_size: int) -> Rotation:
        size = int(head_size * self.fraction)
        if size % 2 or not size:
            raise ValueError(f"Rotary embeddings turn pairs, but {size} features were to turn.")
        angles = positions[..., None, None] * self._frequencies(size).astype(np.float32)
        cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
        tables = Rotation(jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1))
        # XLA would compute them again for every head.
        return jax.lax.optimization_barrier(tables)

    def _frequencies(self, size: int) -> Float[np.ndarray, " pair"]:
        pairs = np.arange(size // 2)
        plain = self.base ** (-2 * pairs / size)
        turns = plain * (self.trained_length or 0) / (2 * math.pi)
        slowed = np.ones(len(pairs))
        if self.scaling == "llama3":
            slowed = np.interp(turns, self.turns, (1, 0))
        elif self.scaling == "yarn":
            slow, fast = (size / 2 * math.log(turns[0] / n, self.base) for n in self.turns)
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
            slowed = np.clip((pairs - first) / (last - first or 1), 0, 1)
        return plain * (1 - slowed + slowed / self.factor)
