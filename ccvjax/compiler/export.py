"""A model and its weights as one file that JAX alone can run."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ccvjax import context, layers
from ccvjax.compiler.placement import Placement
from ccvjax.compiler.program import Program
from ccvjax.io.atomic import replacing
from ccvjax.io.formats import PathLike, local
from ccvjax.io.leaves import named_leaves, write_once
from ccvjax.io.tensors import Tensor
from ccvjax.ops.arrays import describe
from ccvjax.training.selectors import overlaid
from ccvjax.training.signature import rows_of
from ccvjax.training.state import State

# `fun_name` of the exported function. Its number is the version of what that takes and gives.
NAME = "ccvjax_predict_v1"
_BY_EXAMPLE = (
    *(layers.Conv, layers.ConvTranspose, layers.MaxPool, layers.AvgPool, layers.Upsample),
    *(layers.Attention, layers.GatedDelta, layers.MixtureOfExperts, layers.WalshHadamardTransform),
)


def export(
    program: Program,
    state: State,
    path: PathLike,
    dynamic_batch: bool | Sequence[int] = True,
    platforms: str | Sequence[str] | None = None,
    backend: str | None = "reference",
) -> None:
    """Writes `program.predict` for one device, with the weights of `state`, as a `jax.export` file.

    Run it with `jax.export.deserialize(bytearray(data)).call(*inputs)`.

    Args:
        dynamic_batch: True frees the first axis of every input that is as long as the first one.
            Or the positions of the inputs to free, or False for the example's shapes.
        platforms: where it must run: by default "cpu", "cuda" and "tpu".
        backend: the reference lowerings run anywhere, at any batch size. None takes the tuned
            ones, which are chosen by shape and device: they need `dynamic_batch=False` and one
            platform.
    """
    if not isinstance(program, Program) or not isinstance(state, State):
        got = f"{type(program).__name__} and {type(state).__name__}"
        raise TypeError(f"export needs a Program and its State, got {got}.")
    platforms = [platforms] if isinstance(platforms, str) else list(platforms or context.PLATFORMS)
    if unknown := set(platforms) - {*context.PLATFORMS, "rocm"}:
        raise ValueError(f"platforms must be among {context.PLATFORMS}, got {sorted(unknown)}.")
    if backend != "reference" and (dynamic_batch or len(platforms) > 1):
        raise ValueError(f"backend={backend!r} needs dynamic_batch=False and one platform.")
    network = copy.copy(program._network)
    network._placement = Placement()
    network.check_parameters(state.params)
    specs = _with_free_batch(network.specs, dynamic_batch)
    target = platforms[0] if platforms[0] in context.PLATFORMS else None

    def write(tensors: dict[str, Tensor]) -> None:
        arrays = {name: tensor.read() for name, tensor in tensors.items()}
        key: Any = arrays.pop("key")

        def predict(*inputs: Any) -> Any:
            variables = overlaid(state.variables, jax.tree.map(jnp.asarray, arrays))
            with network.tracing(train=False), nn.intercept_methods(_example_by_example):
                return network.run(variables.pop("params"), variables, inputs, key, ())[0]

        predict.__name__ = NAME
        with context.backend(backend, target), context.updated(portable=True), jax.set_mesh(None):
            try:
                exported = jax.export.export(jax.jit(predict), platforms=platforms)(*specs)
            except Exception as error:
                if dynamic_batch:
                    error.add_note(
                        f"The inputs were {describe(specs)}. If the model needs one batch size, "
                        "as for a Reshape without -1, pass dynamic_batch=False."
                    )
                raise
        with replacing(local(path)) as draft:
            draft.write_bytes(exported.serialize())

    write_once(named_leaves(state) | {"key": state.key}, write)


def _example_by_example(method: Callable[..., Any], args: Any, kwargs: Any, about: Any) -> Any:
    """Maps a layer over a batch of unknown size, since hot operations weigh their sizes in Python.

    `vmap` turns that back into one operation on the whole batch.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    free = [[jax.export.is_symbolic_dim(n) for n in getattr(x, "shape", ())] for x in leaves]
    if not (
        about.method_name == "__call__"
        and leaves
        and any(free[0][:1])
        and not any(any(axes[1:]) for axes in free)
        and _keeps_examples_apart(about.module, free)
    ):
        return method(*args, **kwargs)
    if isinstance(about.module, layers.MixtureOfExperts):
        # Its added loss, which no prediction needs, would leak out of the map.
        object.__setattr__(about.module, "balance_weight", 0)

    def one(rows: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(
            structure, [rows[at][None] if at in rows else x for at, x in enumerate(leaves)]
        )
        return jax.tree.map(lambda y: y.squeeze(0), method(*args, **kwargs))

    return jax.vmap(one)({at: x for at, x in enumerate(leaves) if any(free[at])})


def _keeps_examples_apart(layer: nn.Module, free: list[list[bool]]) -> bool:
    """Whether row i of each output depends on row i of the inputs alone, in test mode.

    `free` tells, for each axis of each input, whether it is the batch.
    """
    rank = len(free[0])
    if isinstance(layer, layers.ROIAlign):
        return len(free) == 2 and len(free[1]) > 1 and free[1][0]
    if isinstance(layer, layers.NMS):
        return rank == 3
    if isinstance(layer, layers.LSTM):
        return rank == 3 and layer.batch_first and not layer.return_state
    if isinstance(layer, layers.Partition):
        return layer.axis % rank != 0
    return rank > 1 and isinstance(layer, _BY_EXAMPLE)


def _with_free_batch(specs: tuple[Any, ...], which: bool | Sequence[int]) -> tuple[Any, ...]:
    (batch,) = jax.export.symbolic_shape("batch")
    rows = rows_of(specs)

    def freed(x: Any) -> Any:
        has_batch = x.shape[:1] == (rows,) if which is True else x.ndim > 0
        return jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) if has_batch else x

    everywhere = range(len(specs))
    positions = everywhere if which is True else which or ()
    if not set(positions) <= set(everywhere):
        raise ValueError(f"dynamic_batch needs positions among {len(specs)} inputs, got {which}.")
    return tuple(jax.tree.map(freed, x) if at in positions else x for at, x in enumerate(specs))
