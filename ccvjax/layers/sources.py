"""Layers that bring values of their own into a model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.layers.arguments import is_dtype
from ccvjax.layers.base import Layer, uniform
from ccvjax.ops.arrays import as_array, is_float

__all__ = ["CmdExec", "Parameter", "Scalar", "Variable"]


class Parameter(Layer):
    """Takes no input, and returns its one parameter, `value`, in the compute type.

    It starts uniform on ±`init_bound`, so at zero by default, and is stored as `param_dtype`. In
    a graph, write `L.Parameter(shape)()`.
    """

    shape: Sequence[int]
    init_bound: float = 0.0
    param_dtype: Any = jnp.float32

    def check(self) -> None:
        self.require(min(self.shape, default=0) >= 0, "shape", "a list of sizes")
        self.require(self.init_bound >= 0, "init_bound", "0 or more")
        valid = is_dtype(self.param_dtype, jnp.floating)
        self.require(valid, "param_dtype", "a floating-point type")

    def forward(self) -> Array:
        init = uniform(self.init_bound) if self.init_bound else nn.initializers.zeros
        return self.cast(self.weight("value", init, self.shape, self.param_dtype))


class Constant(Layer):
    """A layer whose `dtype` is that of its result, and may be any numeric type."""

    converts_inputs: ClassVar[bool] = False
    takes_any_dtype: ClassVar[bool] = True

    @nn.nowrap
    def full(self, shape: Sequence[int], value: float) -> Array:
        dtype = context.current().dtype
        return jnp.full(shape, value, jnp.float32 if dtype is None else dtype)


class Scalar(Constant):
    """The constant `value`, of shape `[1]`.

    Given an input, it takes that input's type. Otherwise it has `dtype`, which may be an integer
    type, or else the compute type.
    """

    value: float

    def forward(self, like: Array | None = None) -> Array:
        return self.full([1], self.value) if like is None else jnp.full(1, self.value, like.dtype)


class Variable(Constant):
    """Takes no input, and returns zeros for `Move` to write into. They are not saved or trained.

    They have `dtype`, which may be an integer type, or else the compute type.
    """

    shape: Sequence[int]

    def check(self) -> None:
        self.require(min(self.shape, default=0) >= 0, "shape", "a list of sizes")

    def forward(self) -> Array:
        return self.full(self.shape, 0)


class CmdExec(Layer):
    """Any function as a layer with tensors of its own: `op(*inputs, **params, **constants)`.

    Each entry of `params` is the starting value of a parameter, or a function
    `(key, *input_specs)` that makes it from the inputs' shapes and types. Parameters reach `op`
    in the compute type of the first input. `constants` are given alike, keep their own type, and
    live in the collection `constants`: saved with the model, and never trained. Bind other
    arguments with `functools.partial`.
    """

    op: Callable[..., Any]
    params: Mapping[str, Any] | None = None
    constants: Mapping[str, Any] | None = None

    converts_inputs: ClassVar[bool] = False

    def check(self) -> None:
        for field in ("params", "constants"):
            entries = {} if getattr(self, field) is None else getattr(self, field)
            valid = isinstance(entries, Mapping) and all(isinstance(key, str) for key in entries)
            self.require(valid, field, "a dict by argument name, or None")
        repeated = set(self.params or ()) & set(self.constants or ())
        self.require(not repeated, "constants", "named unlike the params")

    def forward(self, *inputs: Any, **options: Any) -> Any:
        specs = jax.eval_shape(lambda: inputs)

        def make(entry: Any, key: Array, *_: Any) -> Array:
            return as_array(entry(key, *specs) if callable(entry) else entry)

        dtype = context.current().dtype
        if inputs and is_float(inputs[0]):
            inputs = (self.cast(inputs[0]), *inputs[1:])
            dtype = inputs[0].dtype
        tensors = {}
        for name, entry in (self.params or {}).items():
            init = functools.partial(make, entry)
            spec = jax.eval_shape(init, jax.random.key(0))
            if not is_float(spec):
                raise TypeError(f'"{name}" needs floating-point values, or a place in constants.')
            value = self.weight(name, init, spec.shape)
            tensors[name] = value if dtype is None else value.astype(dtype)
        for name, entry in (self.constants or {}).items():
            create = functools.partial(lambda entry: make(entry, self.make_rng("params")), entry)
            tensors[name] = self.variable("constants", name, create).value
        return self.op(*inputs, **tensors, **options)
