"""Pairs a file's tensors with a model's variables by name."""

import collections
import itertools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ccvjax.io.leaves import misfits, require_fit
from ccvjax.io.names import Selection, bare, slashed
from ccvjax.io.tensors import Tensor, require_sound, stacked
from ccvjax.ops.arrays import describe
from ccvjax.training.selectors import Selector


class Layout:
    """A file with Flax's names and axes, which are also ours."""

    def endings(self, last: str) -> list[str]:
        """What the last part of a name in the file may be called in the model."""
        return [last]

    def ignores(self, name: str) -> bool:
        return False

    def convert(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        """`tensor` with its axes where the variable `name` has them."""
        return tensor

    def warn(self) -> None:
        """Reports what `convert` had to assume."""


class _Place(NamedTuple):
    name: str
    # Which copy, where the variable stacks several that the file keeps apart.
    copy: tuple[int, ...]


def matched(
    path: Path,
    tensors: Mapping[str, Tensor],
    names: Mapping[str, str],
    leaves: Mapping[str, Any],
    selectors: tuple[Selector | None, Selector | None],
    layout: Layout,
    advice: str | None = None,
) -> dict[str, Tensor]:
    """A tensor for each selected variable. `names` has the new name of each tensor."""
    selection = Selection(*selectors, [*names, *names.values(), *leaves])
    finder = _Finder(leaves, layout)
    pieces: dict[str, dict[Any, Tensor]] = collections.defaultdict(dict)
    problems, declined = [], set()
    for old, new in names.items():
        place = finder.place(new, tensors[old])
        if not selection.takes(old, new, *(place[:1] if place else ())):
            declined.add(place and place.name)
            continue
        require_sound([tensors[old]])
        if place is None:
            if not layout.ignores(new):
                problems.append(f"extra: {new} {describe(tensors[old])}")
        elif place.copy in pieces[place.name]:
            problems.append(f"twice: {old} and another tensor are both {place.name}")
        else:
            shape = leaves[place.name].shape[len(place.copy) :]
            pieces[place.name][place.copy] = layout.convert(tensors[old], place.name, shape)
    needed = {
        name: x
        for name, x in leaves.items()
        if name in pieces or (name not in declined and selection.takes(name))
    }
    for name, parts in list(pieces.items()):
        if faults := _stack_faults(name, parts, leaves[name].shape):
            problems += faults
            del pieces[name], needed[name]
    variables = {name: stacked(parts) for name, parts in pieces.items()}
    if advice is None:
        advice = "To load a part, or under other names, pass skip=, only= or rename=."
        if type(layout) is Layout and any(name.endswith(".weight") for name in tensors):
            advice = 'These names look like PyTorch\'s: pass layout="torch".'
    if "step" in tensors and "key" in tensors:
        advice += ' To take only the weights of a state, skip=["opt_state/*", "step", "key"].'
    require_fit(path, misfits(variables, needed) + problems, advice)
    layout.warn()
    return variables


def _stack_faults(name: str, parts: Mapping[Any, Tensor], shape: tuple[int, ...]) -> list[str]:
    if list(parts) == [()]:
        return []
    depth = max(map(len, parts))
    wanted = set(itertools.product(*map(range, shape[:depth])))
    faults = [f"missing: copy {list(copy)} of {name}" for copy in sorted(wanted - parts.keys())]
    for copy, part in parts.items():
        if copy not in wanted:
            faults.append(f"extra: copy {list(copy)} of {name}, which has {list(shape[:depth])}")
        elif part.shape != shape[depth:]:
            needs = list(shape[depth:])
            faults.append(
                f"wrong shape: copy {list(copy)} of {name} is {describe(part)}, needs {needs}"
            )
    return faults


class _Finder:
    """Finds a variable by its name or its path, written with dots or slashes."""

    def __init__(self, leaves: Mapping[str, Any], layout: Layout) -> None:
        self._leaves, self._layout = leaves, layout
        self._by_path: dict[str, list[str]] = collections.defaultdict(list)
        self._children: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
        for name in leaves:
            self._by_path[slashed(bare(name))].append(name)
            parts = slashed(bare(name)).split("/")
            for end, part in enumerate(parts):
                self._children[tuple(parts[:end])].add(part)

    def place(self, name: str, tensor: Tensor) -> _Place | None:
        if name in self._leaves:
            return _Place(name, ())
        *layers, last = slashed(bare(name)).split("/")
        for ending in self._layout.endings(last):
            path, copy = self._without_copies([*layers, *ending.split("/")])
            found = [x for x in self._by_path.get(path, ()) if _same_collection(name, x)]
            if len(found) != 1:
                continue
            if not copy or self._leaves[found[0]].ndim == len(copy) + len(tensor.shape):
                return _Place(found[0], copy)
        return None

    def _without_copies(self, parts: list[str]) -> tuple[str, tuple[int, ...]]:
        """Takes a number that names no layer as a copy of a `Repeat`'s block."""
        path: tuple[str, ...] = ()
        copy: tuple[int, ...] = ()
        for part, following in itertools.zip_longest(parts, parts[1:]):
            children: Collection[str] = self._children.get(path, ())
            if part in children or not part.isdecimal():
                path += (part,)
                continue
            copy += (int(part),)
            if len(children) == 1 and following not in children:
                path += tuple(children)
        return "/".join(path), copy


def _same_collection(first: str, second: str) -> bool:
    """True also where one of the names leaves its collection out."""
    own = [slashed(name.removesuffix(bare(name))) for name in (first, second)]
    return own[0] == own[1] or "" in own
