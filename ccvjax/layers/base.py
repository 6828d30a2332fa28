"""The base class of all layers."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError
from jaxtyping import Array

from ccvjax import context
from ccvjax.layers.arguments import declared_kinds, is_dtype, is_integer, require_callable_with
from ccvjax.layers.linen import inside_another_model, modules_in
from ccvjax.layers.symbols import Symbol, symbols_in
from ccvjax.ops.arrays import as_array, describe, is_float

Initializer = Callable[..., Array]


def _named_call(method: Callable[..., Any]) -> Callable[..., Any]:
    # Linen's profiler scopes, `capture_intermediates` and `tabulate` all go by this name.
    method.__name__ = "__call__"
    return method


class Layer(nn.Module):
    """A Linen module that inherits its mode and settings, and that can be called on symbols.

    A subclass declares its arguments as fields, refuses bad ones in `check`, and computes in
    `forward`, which may create parameters as a compact method does. An error raised there is
    given the layer's path and inputs.

    Every layer takes these keywords, where None inherits from the layer around it:
    `dtype` is the compute type, `trainable=False` freezes the parameters, and `checkpoint=True`
    recomputes the layer's activations in the backward pass. `on_notify(layer, tag, payload)` is
    the hook that `notify` calls.
    """

    _: dataclasses.KW_ONLY
    dtype: Any = None
    trainable: bool | None = None
    checkpoint: bool | None = None
    on_notify: Callable[..., Any] | None = None

    # Whether a `dtype=` on this very layer converts all its floating-point inputs. False where
    # one of them is not data, such as box coordinates, and for containers.
    converts_inputs: ClassVar[bool] = True
    # True where `dtype=` is the type of the result, and so may be an integer type.
    takes_any_dtype: ClassVar[bool] = False
    # True where an integer too large for JAX can get a better error further in, as a bad index.
    takes_wide_indices: ClassVar[bool] = False
    # False where `forward` calls `checkpointed` on its parts.
    recomputes_as_a_whole: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for name in ("check", "forward"):
            if name in cls.__dict__:
                nn.nowrap(cls.__dict__[name])
        super().__init_subclass__(**kwargs)

    def __post_init__(self) -> None:
        # Annotations on a user's own layer may be meant more loosely.
        checked: type = type(self) if type(self).__module__.startswith("ccvjax.") else Layer
        for name, test, expected in declared_kinds(checked):
            self.require(test(getattr(self, name)), name, expected)
        if self.dtype is not None and self.takes_any_dtype:
            self.require(is_dtype(self.dtype), "dtype", "a numeric type")
        elif self.dtype is not None:
            self.require(is_dtype(self.dtype, jnp.floating), "dtype", "a floating-point type")
        self.check()
        super().__post_init__()

    @nn.nowrap
    def check(self) -> None:
        """Refuses wrong arguments, at construction."""

    @nn.nowrap
    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Computes the result. It may create parameters and other layers."""
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    @nn.nowrap
    def __call__(self, *inputs: Any, train: bool | None = None, **options: Any) -> Any:
        if symbols_in((inputs, options)) or (self.scope is None and not inputs):
            return Symbol(self, inputs, options if train is None else {**options, "train": train})
        self.require_bound()
        with self.entered(inputs, train):
            inputs = tuple(as_input(x, self.takes_wide_indices) for x in inputs)
            if self.recomputes_as_a_whole:
                return self.checkpointed(lambda layer, *xs: layer._run(*xs, **options), *inputs)
            return self._run(*inputs, **options)

    @nn.nowrap
    def checkpointed(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function(self, *inputs)` under this layer's `checkpoint=`."""
        if self.checkpoint and not context.current().inside_checkpoint:
            return _recomputed(self, function, inputs)
        recompute = context.current().recompute if self.checkpoint is None else self.checkpoint
        # JAX cannot switch recomputation off inside a region, but it can be told what to save.
        with context.updated(recompute=recompute):
            return context.kept(function(self, *context.kept(inputs)))

    @nn.nowrap
    def notify(self, tag: Any, payload: Any = None) -> None:
        """Calls the `on_notify` hook of this layer, then those of the layers that it holds."""
        for layer in modules_in(self):
            if isinstance(layer, Layer) and layer.on_notify:
                layer.on_notify(layer, tag, payload)

    @nn.nowrap
    def parameter(self, name: str) -> Any:
        """One of this layer's parameters, to tie into another place. The layer must run first.

        Outside a running model it gives a symbol.
        """
        if self.scope is None:
            return Symbol(self.parameter, (name,), {})
        if not self.has_variable("params", name):
            with self.entered(()):
                raise ValueError(f"It has no parameter {name!r}, or has not run yet.")
        return self._tied(name)

    def _tied(self, name: str) -> Any:
        # Unlike `parameter`, this is a method that `nn.intercept_methods` sees.
        return self.get_variable("params", name)

    @nn.compact
    @_named_call
    def _run(self, *inputs: Any, **options: Any) -> Any:
        if self.converts_inputs and self.dtype is not None:
            inputs = tuple(x.astype(self.dtype) if is_float(x) else x for x in inputs)
        try:
            return self.forward(*inputs, **options)
        except TypeError:
            require_callable_with(self.forward, inputs, options)
            raise

    @nn.nowrap
    @contextlib.contextmanager
    def entered(self, inputs: Any, train: bool | None = None) -> Iterator[None]:
        """Applies this layer's settings to the code inside, and names the layer in its errors."""
        dtype = None if self.dtype is None else jnp.dtype(self.dtype)
        settings = {"train": train, "dtype": dtype, "trainable": self.trainable}
        changes = {name: value for name, value in settings.items() if value is not None}
        is_new_model = not self.path and inside_another_model(self)
        outside = context.outside_the_model() if is_new_model else contextlib.nullcontext()
        with outside, context.updated(**changes), located(self, inputs):
            yield

    @nn.nowrap
    def require(self, condition: Any, field: str, expected: str) -> None:
        """Refuses the value of `field` unless `condition` holds."""
        if not condition:
            raise ValueError(
                f"{type(self).__name__} needs {field} to be {expected}, "
                f"got {getattr(self, field)!r}."
            )

    @nn.nowrap
    def require_positive(self, *fields: str) -> None:
        """Refuses each of `fields` that is not a positive integer."""
        for field in fields:
            value = getattr(self, field)
            self.require(is_integer(value) and value > 0, field, "a positive integer")

    @nn.nowrap
    def require_finite(self, *fields: str) -> None:
        """Refuses each of `fields` that is not a finite number."""
        for field in fields:
            value = getattr(self, field)
            self.require(
                isinstance(value, numbers.Real) and math.isfinite(value), field, "a number"
            )

    @nn.nowrap
    def require_bound(self) -> None:
        if self.scope is None:
            raise TypeError(
                f"{type(self).__name__} holds no weights, so it cannot be called on arrays. Use "
                "cx.compile(model, x) or model.init and model.apply, or call it on a cx.Input()."
            )

    @nn.nowrap
    def cast(self, x: Array) -> Array:
        """`x` in the compute type: the inherited one, else its own, with float32 for integers."""
        dtype = context.current().dtype
        if dtype is None:
            dtype = x.dtype if is_float(x) else jnp.float32
        return x if x.dtype == dtype else x.astype(dtype)

    @nn.nowrap
    def weight(
        self, name: str, init: Initializer, shape: Sequence[int], dtype: Any = jnp.float32
    ) -> Array:
        """The parameter `name`, in the type that it is stored in."""
        if self.has_variable("params", name):
            stored = nn.meta.unbox(self.get_variable("params", name))
            if stored.shape != tuple(shape):
                raise ValueError(
                    f"This input needs a {name} of shape {list(shape)}, "
                    f"but the layer's is {describe(stored)}."
                    + " A layer in a Repeat cannot also be used outside it."
                    * (stored.ndim != len(shape))
                )
        else:
            stored = self.param(name, init, tuple(shape), dtype)
        value = as_array(stored)
        # A compiler leaves frozen parameters out of the gradient by itself.
        frozen_here = context.current().frozen is None and not context.current().trainable
        return jax.lax.stop_gradient(value) if frozen_here else value

    @nn.nowrap
    def is_frozen(self, parameter: str) -> bool:
        """Whether `trainable=`, on a layer or given to `compile`, freezes this parameter."""
        settings = context.current()
        if settings.frozen is None or not self.has_variable("params", parameter):
            return not settings.trainable
        return "/".join((*self.path, parameter)) in settings.frozen


def uniform(bound: float) -> Initializer:
    """ccv's initialiser: uniform on [−bound, bound]."""
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


def fan_in_uniform(fan_in: int) -> Initializer:
    return uniform(math.sqrt(6 / max(fan_in, 1)))


def _recomputed(module: nn.Module, function: Callable[..., Any], inputs: Any) -> Any:
    """`function(module, *inputs)`, keeping only its inputs for the backward pass."""
    leaves, structure = jax.tree.flatten(inputs)
    traced = [isinstance(leaf, jax.Array) for leaf in leaves]

    def run(module: nn.Module, *arrays: Array) -> Any:
        rest = iter(arrays)
        merged = [next(rest) if is_array else x for x, is_array in zip(leaves, traced, strict=True)]
        with context.updated(recompute=True, inside_checkpoint=True):
            return function(module, *jax.tree.unflatten(structure, merged))

    policy = jax.checkpoint_policies.save_only_these_names(context.KEPT)
    arrays = [leaf for leaf, is_array in zip(leaves, traced, strict=True) if is_array]
    return nn.remat(run, policy=policy)(module, *arrays)


@contextlib.contextmanager
def located(module: nn.Module, inputs: Any) -> Iterator[None]:
    """Makes `module` the current layer, and puts its path and inputs into an error from inside."""
    try:
        with context.inside_layer(module.path):
            yield
    except (TypeError, ValueError, IndexError, FlaxError) as error:
        if not hasattr(error, "layer_path"):
            path = "/".join(module.path) or module.name
            name = f'{type(module).__name__} "{path}"' if path else type(module).__name__
            error.args = (f"{name}, given {describe(inputs) or 'no input'}: {error}",)
            if name not in str(error):  # Some errors build their message from other fields.
                error.add_note(f"In {name}, given {describe(inputs)}.")
            error.layer_path = module.path  # type: ignore[union-attr]
        raise


def as_input(value: Any, allow_wide: bool = False) -> Any:
    """Arrays of other libraries and lists of numbers become JAX arrays. The rest passes."""
    leaves = jax.tree.leaves(value) if isinstance(value, list) else []
    is_numbers = leaves and all(isinstance(leaf, numbers.Number) for leaf in leaves)
    if not is_numbers and not hasattr(value, "__array__"):
        return value
    try:
        return as_array(value)
    except ValueError:
        if allow_wide:
            return np.asarray(value)
        raise
