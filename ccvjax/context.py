"""What a call knows while it is traced.

`Context` holds the settings that change what gets traced, so it is part of JAX's cache keys.
`Notes` holds what one trace learns along the way, and stays out of them.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

BACKENDS = ("reference", "xla", "pallas", "cudnn")
PLATFORMS = ("cpu", "cuda", "tpu")
KEPT = "ccvjax_kept"
OVERCOUNTED = "needs_one_in_"


@dataclasses.dataclass(frozen=True)
class Context:
    train: bool = False
    dtype: Any = None
    trainable: bool = True
    # The nearest `checkpoint=`, and whether any layer further out is recomputed.
    recompute: bool | None = None
    inside_checkpoint: bool = False
    backend: str | None = None
    platform: str | None = None
    interpret: bool = False
    # The code will run on unknown devices, so it gets no kernel unasked.
    portable: bool = False
    # The devices among which a batch is divided.
    mesh: jax.sharding.Mesh | None = None
    # The paths of the frozen parameters, once a compiler has settled them.
    frozen: frozenset[str] | None = None
    # A fresh object here makes JAX trace jitted functions again, so that they leave their notes.
    retrace: object = None


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one call of a hot operation was lowered."""

    layer: tuple[str, ...]
    op: str
    arguments: str
    backend: str
    lowering: str
    passed_over: tuple[tuple[str, str], ...] = ()


@dataclasses.dataclass
class Notes:
    fuse: bool = True
    choices: list[Choice] = dataclasses.field(default_factory=list)
    fusions: list[tuple[tuple[str, ...], str]] = dataclasses.field(default_factory=list)
    # Holding each array keeps its id from being reused.
    origins: dict[int, tuple[Any, object]] = dataclasses.field(default_factory=dict)


_context = jax.make_user_context(Context())
_notes: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)
_layer: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("layer", default=())


def current() -> Context:
    return _context.value


def updated(**changes: Any) -> contextlib.AbstractContextManager[Any]:
    """Enters the current context with some settings replaced."""
    return _context(dataclasses.replace(current(), **changes))


def outside_the_model() -> contextlib.AbstractContextManager[Any]:
    """Drops what layers inherit, so that another model applied here has settings of its own."""
    return updated(train=False, dtype=None, trainable=True, frozen=None)


def is_training() -> bool:
    """Whether the model around this call runs in training mode."""
    return current().train


def backend(
    name: str | None, platform: str | None = None, interpret: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Sets the backend of every hot operation traced inside that has such a backend.

    `platform` targets a kind of device that is not here. `interpret=True` runs that device's
    Pallas kernels on the CPU; with no platform it means "cuda".
    """
    check_backend(name)
    if platform not in (None, *PLATFORMS):
        raise ValueError(f"platform must be one of {PLATFORMS} or None, got {platform!r}.")
    if interpret and platform is None:
        platform = "cuda"
    return updated(backend=name, platform=platform, interpret=interpret)


def check_backend(name: str | None) -> None:
    if name not in (None, *BACKENDS):
        raise ValueError(f"backend must be one of {BACKENDS} or None, got {name!r}.")


def platform() -> str:
    """The kind of device that the traced code is meant for."""
    context = current()
    if context.platform is not None:
        return context.platform
    name = jax.default_backend() if context.mesh is None else context.mesh.devices.flat[0].platform
    return "cuda" if name == "gpu" else name


def kept[T](tree: T) -> T:
    """Saves arrays for the backward pass where `checkpoint=False` interrupts a recomputed part."""
    return keep(tree) if current().recompute is False else tree


def overcounted(times: int) -> contextlib.AbstractContextManager[Any]:
    """Tells `explain()` that the products traced inside do `times` the work that is needed."""
    return jax.named_scope(f"{OVERCOUNTED}{times}")


def keep[T](tree: T) -> T:
    return jax.tree.map(
        lambda x: checkpoint_name(x, KEPT) if isinstance(x, jax.core.Tracer) else x, tree
    )


@contextlib.contextmanager
def _holding[T](variable: contextvars.ContextVar[Any], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def taking_notes(fuse: bool = True) -> contextlib.AbstractContextManager[Notes]:
    """Collects the choices made inside, and lets layers fuse.

    Only for code under `jit`: a fused layer leaves its producer for XLA to remove.
    Nested calls add their notes to the outermost's.
    """
    outer = _notes.get()
    return _holding(_notes, dataclasses.replace(outer, origins={}) if outer else Notes(fuse))


def inside_layer(path: tuple[str, ...]) -> contextlib.AbstractContextManager[Any]:
    return _holding(_layer, path)


def note_choice(**facts: Any) -> None:
    if notes := _notes.get():
        notes.choices.append(Choice(layer=_layer.get(), **facts))


def note_fusion(description: str) -> None:
    """Tells `explain()` that the current layer, or the loss, fused with what came before."""
    if notes := _notes.get():
        notes.fusions.append((_layer.get(), description))


def note_origin[T](value: T, origin: object) -> T:
    """Records what `value` was computed from, so that its consumer can call a fused operation."""
    if (notes := _notes.get()) and notes.fuse:
        notes.origins[id(value)] = (value, origin)
    return value


def origin_of[T](value: object, kind: type[T]) -> T | None:
    """The origin recorded for this very array, if it is of the given kind."""
    notes = _notes.get()
    _, origin = notes.origins.get(id(value), (None, None)) if notes else (None, None)
    return origin if isinstance(origin, kind) else None
