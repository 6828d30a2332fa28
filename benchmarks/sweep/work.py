"""What the sweep's tables are made of."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

Function = Callable[..., Any]

# The ways to call a layer. Overhead shows at a small size, and the lowering at a large one.
APPLY = ("apply", "apply+grad")
SMALL = (*APPLY, "predict", "fit")
LARGE = (*APPLY, "step")
PROGRAM = ("predict", "step", "fit")
# The ways to call a function.
JIT = ("jit", "jit+grad")


class Drawn(NamedTuple):
    """An input that `draw(random, shape)` makes. In the tables, a bare shape means `normal`."""

    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
    # True for floats that are not data, such as boxes: they stay float32 and have no gradient.
    fixed: bool = False


def normal(*shape: int, scale: float = 1.0) -> Drawn:
    return Drawn(shape, lambda random, shape: scale * random.standard_normal(shape, np.float32))


def uniform(low: float, high: float, *shape: int, fixed: bool = False) -> Drawn:
    return Drawn(shape, lambda random, shape: np.float32(random.uniform(low, high, shape)), fixed)


def integers(limit: int, *shape: int) -> Drawn:
    return Drawn(shape, lambda random, shape: random.integers(limit, size=shape, dtype=np.int32))


def distinct(*shape: int) -> Drawn:
    """No two values are equal, so no result depends on how ties are broken."""

    def draw(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return random.permutation(np.linspace(-1, 1, np.prod(shape), dtype="f")).reshape(shape)

    return Drawn(shape, draw)


def drawn(spec: Any) -> Drawn:
    return spec if isinstance(spec, Drawn) else normal(*spec)


class Loss(NamedTuple):
    """`loss(outputs, targets)` for each contender. The peers' forms give the mean."""

    ours: Function
    jax: Function
    torch: Function
    targets: Any = None


def _squares(outputs: Any, _: Any) -> Any:
    floats = [y for y in jax.tree.leaves(outputs) if "float" in str(y.dtype)]
    return {f"output {index}": y**2 for index, y in enumerate(floats)}


def _mean_square(outputs: Any, _: Any) -> Any:
    return functools.reduce(operator.add, (y.mean() for y in _squares(outputs, None).values()))


MEAN_SQUARE = Loss(_squares, _mean_square, _mean_square)


@dataclasses.dataclass(frozen=True)
class Work:
    """One public name at one size. It gives one row for each interface in `through`.

    `ours` is a layer or a function of the inputs. The peers take the inputs and then, by keyword,
    the layer's variables (`kernel`, `scale`, `mean`, or a dict for each sublayer), all in ccvjax's
    layout. Interfaces that do not apply are left out: gradients without a floating-point result,
    and `fit` where the inputs share no batch axis.
    """

    name: str
    ours: Any
    jax: Function
    torch: Function
    inputs: Sequence[Any]
    # The layer's arguments, for the size column.
    note: str = ""
    through: Sequence[str] | None = None
    dtype: str = "float32"
    # The mode under `apply`. `step` and `fit` always train, and `predict` never does.
    train: bool = False
    # For an input's position or a variable's name, its axes in the order that PyTorch stores them.
    orders: dict[int | str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    loss: Loss = MEAN_SQUARE
    tolerance: float | None = None
    # What of each NumPy result must agree, where random draws or ties make the results differ.
    compared: Function = np.asarray

    @property
    def is_layer(self) -> bool:
        return isinstance(self.ours, nn.Module)

    @property
    def size(self) -> str:
        shapes = ["x".join(map(str, drawn(spec).shape)) for spec in self.inputs]
        dtype = "" if self.dtype == "float32" else self.dtype
        return " ".join(filter(None, [*shapes, self.note, dtype]))

    def in_bfloat16(self, **changes: Any) -> "Work":
        """The twin whose time the report sets against this one's."""
        return dataclasses.replace(self, **{"dtype": "bfloat16", "through": None, **changes})


def sized(
    name: str,
    ours: Any,
    jax: Function,
    torch: Function,
    small: Sequence[Any],
    large: Sequence[Any],
    bfloat16: bool = False,
    **options: Any,
) -> Iterator[Work]:
    """The same layer or function on small and on large inputs."""
    for inputs, through in ((small, SMALL), (large, LARGE)):
        through = through if isinstance(ours, nn.Module) else JIT
        work = Work(name, ours, jax, torch, inputs, **{"through": through, **options})
        yield work
    if bfloat16:
        yield work.in_bfloat16()
