"""A model that is built from the shapes of its inputs."""

from collections.abc import Callable
from typing import Any

import jax

from ccvjax.layers.containers import Container, Lambda, as_module, call
from ccvjax.layers.linen import bound_copy, identity, modules_in, unbound_construction

__all__ = ["Dynamic"]


class Dynamic(Container):
    """Runs the model that `build(*specs)` returns, given a `jax.ShapeDtypeStruct` for each input.

    `build` is called again for new shapes, and must create every layer that it uses.
    """

    build: Callable[..., Any]

    def check(self) -> None:
        self.require(callable(self.build), "build", "a function from input specs to a model")

    def forward(self, *inputs: Any, **options: Any) -> Any:
        specs = jax.eval_shape(lambda: inputs)
        with unbound_construction():
            first_new = identity(Lambda(self.build))
            model = as_module(self.build(*specs))
        for layer in modules_in(model):
            if identity(layer) < first_new:
                raise ValueError(
                    f"The builder uses a {type(layer).__name__} that was made outside it, whose "
                    "weights could not be shared. Create the layer inside the builder."
                )
        return call(bound_copy(model, self), *inputs, **options)
