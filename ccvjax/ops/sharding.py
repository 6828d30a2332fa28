"""Keeps an operation's work divided among devices.

XLA cannot partition a loop over the batch or a Pallas kernel. Left alone it gathers the whole
batch on every device, and each repeats all the work.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from ccvjax import context


def per_device[T](fn: Callable[..., T], batched: Sequence[bool]) -> Callable[..., T]:
    """`fn`, run by each device on its own share of the batch.

    The arguments marked in `batched`, and all outputs, have the batch as their leading axis. The
    others reach every device whole. With none marked, every device computes the whole result.
    """

    def divided(*args: Any) -> T:
        mesh = _mesh_of(args)
        if mesh is None:
            return fn(*args)
        rows = jax.tree.leaves([arg for arg, marked in zip(args, batched, strict=True) if marked])
        axes = _batch_axes(mesh, rows[0]) if rows else ()
        size = rows[0].shape[0] if rows else 0
        missing = -size % math.prod(mesh.shape[axis] for axis in axes)

        def prepare(x: jax.Array, marked: bool) -> jax.Array:
            if marked and missing:
                x = jnp.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1))
            if mesh.explicit_axes:
                x = jax.sharding.reshard(x, jax.NamedSharding(mesh, specs[marked]))
            return x

        specs = {True: P(axes or None), False: P()}
        outputs = jax.shard_map(
            fn,
            mesh=mesh,
            in_specs=tuple(specs[marked] for marked in batched),
            out_specs=specs[True],
            check_vma=False,
        )(
            *(
                jax.tree.map(lambda x, marked=marked: prepare(x, marked), arg)
                for arg, marked in zip(args, batched, strict=True)
            )
        )
        return jax.tree.map(lambda y: y[:size], outputs) if missing else outputs

    return divided


def _mesh_of(args: Any) -> Any:
    """The mesh to divide work over: None on one device, or where the work is divided already."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return None
    if (mesh := context.current().mesh) is not None:
        return mesh if mesh.size > 1 else None
    for leaf in jax.tree.leaves(args):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.size > 1 and not mesh.manual_axes:
            return mesh if isinstance(leaf, jax.core.Tracer) else leaf.sharding.mesh
    return None


def _batch_axes(mesh: Any, rows: jax.Array) -> tuple[str, ...]:
    if not mesh.explicit_axes:
        return tuple(mesh.axis_names)
    axes = jax.typeof(rows).sharding.spec[0]
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def _varying_axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def varying_like[T](tree: T, *others: Any) -> T:
    """`tree`, typed as varying over every `shard_map` axis that one of `others` varies over.

    Inside a user's `shard_map`, a loop's first carry and a kernel's result need this.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree
