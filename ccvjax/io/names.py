"""`rename=`, `skip=` and `only=`."""

import re
from collections.abc import Callable, Iterable, Mapping

from ccvjax.training.selectors import Selector, matching

Rename = Mapping[str, str] | Callable[[str], str | None]
_COLLECTION = re.compile(r"^(params|batch_stats|constants|cache)[./]")


def bare(name: str) -> str:
    """A variable's path: its name without the collection."""
    return _COLLECTION.sub("", name)


def slashed(name: str) -> str:
    return name.replace(".", "/")


class Selection:
    """A selector may call a tensor by its name or its path, and with slashes for dots.

    A parameter's path also selects its gradient and what the optimizer keeps for it.
    """

    def __init__(self, skip: Selector | None, only: Selector | None, names: Iterable[str]) -> None:
        names = list(names)
        self._parameters = {bare(name) for name in names if name.startswith("params/")}
        known = _spellings(names)
        self._skipped = set() if skip is None else matching(known, skip)
        self._only = None if only is None else matching(known, only)

    def takes(self, *names: str) -> bool:
        """Whether the tensor that goes by all these names is wanted."""
        spellings = _spellings(names) | {self._owner(name) for name in names}
        if spellings & self._skipped:
            return False
        return self._only is None or bool(spellings & self._only)

    def of[T](self, tensors: Mapping[str, T]) -> dict[str, T]:
        return {name: tensor for name, tensor in tensors.items() if self.takes(name)}

    def _owner(self, name: str) -> str:
        parts = name.split("/") if name.startswith(("opt_state/", "grads/")) else []
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((ending for ending in endings if ending in self._parameters), name)


def _spellings(names: Iterable[str]) -> set[str]:
    return {x for name in names for x in (name, bare(name), slashed(name), slashed(bare(name)))}


def new_names(names: Iterable[str], rename: Rename | None) -> dict[str, str]:
    """The new name of each tensor that `rename` does not drop."""
    names = list(names)
    if rename is None:
        return {name: name for name in names}
    if isinstance(rename, Mapping):
        return _mapped(names, rename)
    if not callable(rename):
        raise TypeError(f"rename must be a dict or a function from name to name, got {rename!r}.")
    return {name: new for name in names if (new := rename(name)) is not None}


def under_new_names[T](tensors: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    origins: dict[str, str] = {}
    for old, new in names.items():
        if origins.setdefault(new, old) != old:
            raise ValueError(f'rename= gives both "{origins[new]}" and "{old}" the name "{new}".')
    return {new: tensors[old] for new, old in origins.items()}


def _mapped(names: list[str], rename: Mapping[str, str]) -> dict[str, str]:
    """A key stands for a whole name or for its first parts. The longest that matches applies."""
    if not all(isinstance(x, str) for pair in rename.items() for x in pair):
        raise TypeError(f"rename needs names for keys and values, got {rename!r}.")
    patterns = {old: _pattern(old) for old in sorted(rename, key=len, reverse=True)}
    result, unused = {}, set(rename)
    for name in names:
        matches = {old: match for old, x in patterns.items() if (match := x.match(name))}
        unused -= matches.keys()
        result[name] = name
        for old, match in list(matches.items())[:1]:
            collection, *wild = match.groups("")
            first, *others = rename[old].split("*")
            if len(others) > len(wild):
                raise ValueError(f"rename= has more * in {rename[old]!r} than in {old!r}.")
            new = first + "".join(x + y for x, y in zip(wild, others, strict=False))
            rest = name[match.end() :] if new else name[match.end() :].lstrip("./")
            result[name] = (collection if bare(new) == new else "") + new + rest
    if unused:
        raise ValueError(
            f"The keys {sorted(unused)} of rename= match no name in the file, whose first names "
            f"are {names[:5]}. Each key is a name in the file, and its value the model's."
        )
    return result


def _pattern(old: str) -> re.Pattern[str]:
    """Dots and slashes are alike, and `*` is any text, as little as will do."""
    pieces = ["[./]".join(map(re.escape, re.split("[./]", piece))) for piece in old.split("*")]
    end = "" if not old or old[-1] in "./" else r"(?=[./]|\Z)"
    collection = _COLLECTION.pattern.replace("^(", "(?:")
    return re.compile(f"({collection})??{'(.*?)'.join(pieces)}{end}", re.DOTALL)
