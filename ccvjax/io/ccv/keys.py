"""The keys of a store: ids such as `t-fc-0-1`, bare or under a name as in `__net__[t-fc-0-1]`."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ccvjax.io.tensors import Tensor

_ID = re.compile(r"[tr]-(.+-)?\d+-\d+(\(\d+\))?", re.DOTALL)
_NAMED = re.compile(r"__(.*?)__\[(.*)\]", re.DOTALL)
_REPLICA = re.compile(r"\(\d+\)$")


def is_id(key: str) -> bool:
    return bool(_ID.fullmatch(key))


def has_ids(keys: Collection[str]) -> bool:
    return any(map(is_id, keys))


def with_replica(id_: str) -> str:
    """State is kept for each device of a data-parallel model. The first one's is meant."""
    return f"{id_}(0)" if id_.startswith("r") and not _REPLICA.search(id_) else id_


def without_replica(id_: str) -> str:
    return _REPLICA.sub("", id_)


def outermost_name(id_: str) -> str:
    """The name of its outermost scope, which is empty for an unnamed layer."""
    parts = id_.split("-")[1:]
    return "-".join(itertools.takewhile(lambda part: not part.isdecimal(), parts))


def key_of(name: str | None, id_: str) -> str:
    return id_ if name is None else f"__{name}__[{id_}]"


def under(
    path: Path, name: str | None, tensors: Mapping[str, Tensor], required: bool
) -> dict[str, Tensor]:
    """The rows written under `name`. It is `required` if every model in the file has one."""
    matches = {key: match for key in tensors if (match := _NAMED.fullmatch(key))}
    names = sorted({match[1] for match in matches.values()})
    if name is None and not (required and names and not has_ids(tensors)):
        return dict(tensors)
    if name not in names:
        advice = f"Pass one of {names} as name=" if names else "Leave name= out"
        raise ValueError(f"{path} has no model under the name {name!r}. {advice}.")
    return {match[2]: tensors[key] for key, match in matches.items() if match[1] == name}


def outdated_by(name: str | None, ids: Collection[str]) -> Callable[[str], bool]:
    """Tells the rows of the model that one with these ids replaces from those of other models."""
    if name is not None:
        return lambda key: key.startswith(key_of(name, "")[:-1])
    scopes = set(map(outermost_name, ids))
    return lambda key: is_id(key) and outermost_name(key) in scopes
