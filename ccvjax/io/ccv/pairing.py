"""Pairs a model's variables with a store's rows, in both directions."""

import collections
import functools
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ccvjax.io.ccv.ids import Ids, applications, ids_of, other_readings
from ccvjax.io.ccv.keys import is_id, outermost_name, with_replica, without_replica
from ccvjax.io.ccv.layouts import PARAMETER, Row
from ccvjax.io.ccv.order import SUM
from ccvjax.io.leaves import misfits, require_fit
from ccvjax.io.names import Selection, bare
from ccvjax.io.structure import LARGE_KERNELS, Structure
from ccvjax.io.tensors import Tensor, require_sound, stacked
from ccvjax.ops.arrays import describe

_STARTS = ("t-", "r-")


class Pairing:
    """The id of each of a model's rows: derived, or given by `ids=`."""

    def __init__(
        self, structure: Structure, leaves: Mapping[str, Any], given: Mapping[str, str] | None
    ) -> None:
        self._root, self._leaves = applications(structure, leaves), leaves
        self._derived = ids_of(self._root)
        covered = {name for row in self._derived for name in row.names}
        for name in leaves:
            if name not in covered:
                self._derived[_foreign_row(name, leaves[name].shape, structure)] = [None]
        self._given = _given_ids(given or {}, self._derived)
        self._ids = self._derived | self._given

    def names(self) -> list[str]:
        """All that a selector may call the rows."""
        return [name for row in self._ids for name in self._names(row)]

    def rows(self, variables: Mapping[str, Tensor], selection: Selection) -> dict[str, Tensor]:
        """ccv's tensors by id: parameters first, then state, in build order."""
        ids = self._certain(selection)
        rows = sorted(ids, key=lambda row: row.letter != PARAMETER)
        return {id_: row.packed(variables) for row in rows for id_ in ids[row]}

    def variables(
        self, path: Path, tensors: Mapping[str, Tensor], selection: Selection
    ) -> dict[str, Tensor]:
        """The model's variables from the file's `tensors`, which are by id."""
        pieces: dict[str, dict[Any, Tensor]] = collections.defaultdict(dict)
        selected = self._certain(selection)
        left_out = {name for row in self._ids.keys() - selected.keys() for name in row.names}
        partial = left_out & {name for row in selected for name in row.names}
        problems = [f"selected: only some copies of {name}" for name in sorted(partial)]
        # An LSTM's variables all come from one row, which is read once.
        read = functools.lru_cache(1)(lambda id_: tensors[id_].read())
        for row, ids in selected.items():
            found = [id_ for id_ in ids if id_ in tensors]
            require_sound(tensors[id_] for id_ in found)
            if not found:
                problems.append(f"missing: {ids[0]} {list(row.shape)}, for {_label(row)}")
            elif not (fitted := row.fitted_to(tensor := tensors[found[0]])):
                problems.append(
                    f"wrong shape: {found[0]} is {describe(tensor)}, "
                    f"and {_label(row)} needs {list(row.shape)}"
                )
            elif any(not _equal(tensor, tensors[other]) for other in found[1:]):
                problems.append(_several_sets(row, found))
            else:
                whole = functools.partial(read, found[0]) if len(row.names) > 1 else tensor.read
                for name, piece in fitted.unpacked(tensor.dtype, whole).items():
                    pieces[name][row.index] = piece
        problems += [
            f"extra: {id_} {describe(tensors[id_])}"
            for id_ in self._unclaimed(tensors)
            if selection.takes(id_)
        ]
        advice = "Build the model as it was in ccv, or pass ids=, skip= or only=."
        require_fit(path, problems, advice)
        variables = {name: stacked(parts) for name, parts in pieces.items()}
        needed = {name: self._leaves[name] for name in variables}
        require_fit(path, misfits(variables, needed), advice)
        return variables

    def _names(self, row: Row) -> list[str]:
        return [*row.names, *(with_replica(id_) for id_ in self._ids[row] if id_)]

    def _unclaimed(self, keys: Collection[str]) -> list[str]:
        """The file's ids that are this model's and have no place in it."""
        claimed = {id_ for ids in self._ids.values() for id_ in ids}
        for row in self._given:
            # Choosing one of a shared layer's sets of statistics declines the others.
            claimed.update(self._derived[row] if len(self._derived[row]) > 1 else ())
        known = {without_replica(id_) for id_ in claimed if id_}
        # A named model shares a file with others even when they were all written without a name.
        scopes = set(map(outermost_name, known)) if self._root.name else None
        return [
            key
            for key in keys
            if is_id(key)
            and without_replica(key) not in known
            and (scopes is None or outermost_name(key) in scopes)
        ]

    def _certain(self, selection: Selection) -> dict[Row, list[str]]:
        """The ids of the selected rows. Any doubt about them is an error or a warning."""
        rows = [row for row in self._ids if selection.takes(*self._names(row))]
        if unknown := [bare(row.names[0]) for row in rows if None in self._ids[row]]:
            raise ValueError(
                f"ccv's ids cannot be derived for {unknown}: they lie in or after a module whose "
                "layers ccv does not have, or that cannot be seen. For a Dynamic, pass the "
                f'program as model=. Otherwise give each its id, as in ids={{"{unknown[0]}": '
                '"t-0-0"}, or leave it out with skip=.'
            )
        for row in rows:
            if row.kind is None and row.names[0].endswith("kernel") and len(row.shape) > 2:
                raise ValueError(
                    f"ccv's layout for {_label(row)} depends on the kind of its layer, which "
                    "cannot be seen. Pass the compiled program as model=."
                )
        self._question([row for row in rows if row not in self._given])
        ids = {row: [with_replica(id_) for id_ in self._ids[row] if id_] for row in rows}
        owners: dict[str, Row] = {}
        for row in rows:
            for id_ in ids[row]:
                if (first := owners.setdefault(id_, row)) != row:
                    raise ValueError(
                        f"{_label(first)} and {_label(row)} both have the id {id_}. "
                        "Give one of them another with ids=."
                    )
            if any("/hr_l" in name for name in row.names[1:]):
                warnings.warn(
                    f'The place of the projections in the buffer of the LSTM "{row.layer}" has not '
                    "been confirmed against ccv. Check the model's outputs.",
                    stacklevel=2,
                )
        return ids

    def _question(self, rows: list[Row]) -> None:
        warning = None
        for reason, other in other_readings(self._root):
            moved = [row for row in rows if other[row] != self._derived[row]]
            if moved and reason == SUM:
                raise ValueError(
                    "In ccv, a + b + c is either sum(a, b, c) or two additions, and they number "
                    "these layers differently. Write it with L.Sum() or L.Add() as ccv's model "
                    f"does, or pass\n  ids={_as_argument(moved, other)} for one sum, or\n"
                    f"  ids={_as_argument(moved, self._derived)} for additions."
                )
            if moved and _shapes_by_id(moved, other) == _shapes_by_id(moved, self._derived):
                warning = warning or (
                    "Each function or slice in this graph is taken as one layer of ccv's, with the "
                    "same arguments. If one stands for several, equal layers swap their "
                    "weights. Use ccv's own layers, or confirm the order with "
                    f"ids={_as_argument(moved, self._derived)}."
                )
        if warning:
            warnings.warn(warning, stacklevel=2)


def _foreign_row(name: str, shape: tuple[int, ...], structure: Structure) -> Row:
    """A variable outside ccv's layers, whose layout only its name and its layer's class tell."""
    layer = bare(name).rpartition("/")[0]
    kind = structure.kind(layer)
    if len(shape) > 2 and name.endswith("kernel") and kind not in LARGE_KERNELS:
        kind = None
    return Row((name,), (), layer, kind, (shape,), foreign=True)


def _given_ids(given: Mapping[str, str], derived: Ids) -> Ids:
    """Entries are `variable: id`, or `layer: id without its last number`, either way round."""
    ids: Ids = {}
    pairs = [
        (y, x) if x[:2] in _STARTS and y[:2] not in _STARTS else (x, y) for x, y in given.items()
    ]
    # A layer's path is shorter than its variables', whose own entries therefore win.
    for target, id_ in sorted(pairs, key=lambda pair: len(pair[0])):
        if id_[:2] not in _STARTS:
            raise ValueError(f'ids= needs ids like "t-0-1" or "r-bn-0-0", got {id_!r}.')
        found: Ids = {}
        counts: collections.Counter[str] = collections.Counter()
        for row in derived:
            if target in (row.names[0] + row.copy, bare(row.names[0]) + row.copy):
                found[row] = [id_]
            elif target == row.layer + row.copy and id_[0] in (PARAMETER, row.letter):
                if row.foreign:
                    raise ValueError(
                        f"The order of the tensors in {target!r} is unknown. Give each its own "
                        f'id, as in ids={{"{_label(row)}": "{id_}-0"}}.'
                    )
                found[row] = [f"{row.letter}{id_[1:].removesuffix('-*')}-{counts[row.letter]}"]
                counts[row.letter] += 1
        if not found:
            known = [_label(row) for row in derived]
            raise ValueError(f"ids= names {target!r}, which is no layer or variable of {known}.")
        ids |= found
    return ids


def _label(row: Row) -> str:
    return (bare(row.names[0]) if len(row.names) == 1 else row.layer) + row.copy


def _as_argument(rows: list[Row], ids: Ids) -> dict[str, str]:
    """`ids=` with an entry for the layer of each row."""
    return {row.layer + row.copy: str(ids[row][0]).rpartition("-")[0] for row in reversed(rows)}


def _shapes_by_id(rows: list[Row], ids: Ids) -> dict[str | None, tuple[int, ...]]:
    return {id_: row.shape for row in rows for id_ in ids[row]}


def _equal(first: Tensor, second: Tensor) -> bool:
    return np.array_equal(first.read(), second.read())


def _several_sets(row: Row, ids: list[str]) -> str:
    choices = " or ".join(f"ids={_as_argument([row], {row: [id_]})}" for id_ in ids)
    return (
        f"several sets of statistics: {_label(row)} is shared, and ccv kept one for each "
        f"application, {', '.join(ids)}. Which should it take? Pass {choices}."
    )
