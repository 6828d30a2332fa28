"""Where states and batches live: on one device, on several, or across hosts."""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import NamedSharding, P, lax
from jax.sharding import AxisType, Mesh

from ccvjax import context
from ccvjax.compiler.hosts import joined_batch
from ccvjax.ops.arrays import is_float
from ccvjax.training.batches import require_count
from ccvjax.training.state import State


def place(devices: Any, shard_params: bool) -> "Placement":
    if devices is None:
        if shard_params:
            raise ValueError('shard_params=True needs devices=, such as devices="all".')
        return Placement()
    if isinstance(devices, Mesh):
        # Explicit axes would make every layer state how its results are sharded.
        automatic = (AxisType.Auto,) * len(devices.axis_names)
        return DataParallel(Mesh(devices.devices, devices.axis_names, automatic), shard_params)
    available = jax.devices()
    if isinstance(devices, str) and devices == "all":
        devices = len(available)
    require_count('devices, unless it is "all" or a Mesh,', devices)
    if devices > len(available):
        raise ValueError(f"{devices} devices were asked for, but JAX has {len(available)}.")
    return DataParallel(Mesh(np.array(available[:devices]), ("data",)), shard_params)


class Placement:
    """One device: everything stays where JAX puts it."""

    mesh: Mesh | None = None
    spans_hosts = False

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a call from outside any trace."""
        return contextlib.nullcontext()

    def put_state(self, state: State) -> State:
        return state

    def put_variables(self, variables: Any) -> Any:
        return variables

    def put_batch(self, batch: Any, axis: int = 0) -> Any:
        return batch

    def abstract_state(self, state: Any) -> Any:
        """Shapes with their placement, to compile for."""
        return state

    def abstract_batch(self, batch: Any) -> Any:
        return batch

    def divided(self, batch: Any) -> Any:
        """Inside a trace, spreads a batch over the devices."""
        return batch

    def settled(self, variables: Any) -> Any:
        """Inside a trace, puts a state, or a part of one, where it lives."""
        return variables

    def returned(self, results: Any, batch: Any) -> Any:
        """Inside a trace, readies what was computed from `batch` to leave the executable."""
        return results

    def layer_outputs(self, rows: int) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class DataParallel(Placement):
    """The batch is divided over every axis of a mesh. The state is copied, or sharded too."""

    mesh: Mesh

    def __init__(self, mesh: Mesh, shard_params: bool) -> None:
        self.mesh = mesh
        self.spans_hosts = len({device.process_index for device in mesh.devices.flat}) > 1
        self._shard_params = shard_params
        self._whole = NamedSharding(mesh, P())

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        return jax.set_mesh(self.mesh)

    def put_state(self, state: State) -> State:
        # Looking costs far less than placing.
        meshes = (
            getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(state)
        )
        placed = all(mesh is self.mesh or mesh == self.mesh for mesh in meshes)
        return state if placed else self.put_variables(state)

    def put_variables(self, variables: Any) -> Any:
        def put(x: Any) -> Any:
            if self.spans_hosts and getattr(x, "is_fully_addressable", True):
                host = np.asarray(x)
                return jax.make_array_from_callback(x.shape, self._for_state(x), lambda i: host[i])
            return jax.device_put(x, self._for_state(x))

        return jax.tree.map(put, variables)

    def put_batch(self, batch: Any, axis: int = 0) -> Any:
        if self.spans_hosts:
            return joined_batch(batch, self.mesh, axis)
        return jax.device_put(batch, jax.tree.map(lambda x: self._for_batch(x, axis), batch))

    def abstract_state(self, state: Any) -> Any:
        return jax.tree.map(lambda x: x.update(sharding=self._for_state(x)), state)

    def abstract_batch(self, batch: Any) -> Any:
        return jax.tree.map(lambda x: x.update(sharding=self._for_batch(x, 0)), batch)

    def divided(self, batch: Any) -> Any:
        def divide(x: Any) -> Any:
            if not isinstance(x, jax.core.Tracer) or not x.ndim:
                return x
            divided = lax.with_sharding_constraint(x, self._along(0))
            return context.note_origin(divided, context.origin_of(x, object))

        return jax.tree.map(divide, batch)

    def settled(self, variables: Any) -> Any:
        return jax.tree.map(
            lambda x: lax.with_sharding_constraint(x, self._for_state(x)), variables
        )

    def returned(self, results: Any, batch: Any) -> Any:
        if all(x.shape[0] % self.mesh.size == 0 for x in jax.tree.leaves(batch) if x.ndim):
            return results
        # XLA would spread an uneven batch over a part of the mesh, which JAX cannot describe.
        return lax.with_sharding_constraint(results, self._whole)

    def layer_outputs(self, rows: int) -> contextlib.AbstractContextManager[Any]:
        """Keeps activations divided by example, where sharded weights might pull them elsewhere."""

        def divide(method: Callable[..., Any], args: Any, kwargs: Any, _: Any) -> Any:
            result = method(*args, **kwargs)
            return self.divided(result) if getattr(result, "shape", ())[:1] == (rows,) else result

        return nn.intercept_methods(divide) if self._shard_params else contextlib.nullcontext()

    def _along(self, axis: int) -> NamedSharding:
        return NamedSharding(self.mesh, P(*[None] * axis, self.mesh.axis_names))

    def _for_batch(self, x: Any, axis: int) -> NamedSharding:
        # Padding a batch would change its statistics, so one that does not divide goes whole to
        # every device, and `divided` spreads it unevenly from there.
        divides = x.ndim > axis and x.shape[axis] % self.mesh.size == 0
        return self._along(axis) if divides else self._whole

    def _for_state(self, x: Any) -> NamedSharding:
        axes = [axis for axis, size in enumerate(x.shape) if size % self.mesh.size == 0]
        if not (self._shard_params and axes and is_float(x)):
            return self._whole
        # The last of the longest axes: the first may be the one that a `Repeat` loops over.
        return self._along(max(axes, key=lambda axis: (x.shape[axis], axis)))
