"""Parameter paths, and the globs that select them."""

import difflib
import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from ccvjax.ops.arrays import as_array, describe

Selector = str | Sequence[str]


def path_of(keys: Sequence[Any]) -> str:
    # The box of `nn.with_partitioning` is no part of a path.
    keys = [key for key in keys if key != jax.tree_util.GetAttrKey("value")]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves of `tree` under their paths, such as `head/kernel`."""
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def matching(paths: Collection[str], selector: Selector) -> set[str]:
    """The paths that any glob of `selector` matches. A glob that matches nothing is an error."""
    globs = [selector] if isinstance(selector, str) else selector
    if not isinstance(globs, Collection) or not globs or not all(isinstance(g, str) for g in globs):
        raise TypeError(f'A selector is a glob like "head/*", or a list of them, got {selector!r}.')
    matched = set()
    for glob in globs:
        # A layer's name may itself hold brackets.
        found = {path for path in paths if path == glob or fnmatch.fnmatchcase(path, glob)}
        if not found:
            nearest = difflib.get_close_matches(glob, paths, n=5, cutoff=0)
            raise ValueError(f"The selector {glob!r} matches no path. The nearest are {nearest}.")
        matched |= found
    return matched


def select(params: Any, selector: Selector) -> Any:
    """A tree like `params` that is True where `selector` matches: the mask that optax takes."""
    matched = matching(by_path(params), selector)
    return jax.tree.map_with_path(lambda keys, _: path_of(keys) in matched, params)


def get_parameters(params: Any, selector: Selector = "*") -> dict[str, Any]:
    """The arrays that `selector` matches, by path."""
    leaves = by_path(params)
    matched = matching(leaves, selector)
    return {path: x for path, x in leaves.items() if path in matched}


def set_parameters(params: Any, values: Mapping[str, Any]) -> Any:
    """`params` with the arrays at the paths of `values` replaced. Each keeps its shape and type."""
    old = {path: x for path, x in by_path(params).items() if path in values}
    new = {path: as_array(value) for path, value in values.items()}
    if problems := mismatches(new, old):
        raise ValueError("These values do not fit the parameters:\n  " + "\n  ".join(problems))
    return overlaid(params, {path: x.astype(old[path].dtype) for path, x in new.items()})


def only(tree: Any, paths: Collection[str]) -> Any:
    """`tree` with None for every leaf that is not in `paths`."""
    return jax.tree.map_with_path(lambda keys, x: x if path_of(keys) in paths else None, tree)


def overlaid(tree: Any, part: Any) -> Any:
    """`tree` with the leaves that `part` has, wherever it does not hold None."""
    leaves = by_path(part)
    return jax.tree.map_with_path(lambda keys, x: leaves.get(path_of(keys), x), tree)


def mismatches(got: dict[str, Any], needed: dict[str, Any]) -> list[str]:
    """One line for each array that is missing, extra or of the wrong shape."""
    lines = [f"missing: {path} {describe(x)}" for path, x in needed.items() if path not in got]
    for path, x in got.items():
        if path not in needed:
            lines.append(f"extra: {path} {describe(x)}")
        elif tuple(x.shape) != tuple(needed[path].shape):
            lines.append(f"wrong shape: {path} is {describe(x)}, needs {list(needed[path].shape)}")
    return lines
