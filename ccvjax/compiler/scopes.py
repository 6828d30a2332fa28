"""Layer paths as JAX's named scopes, and back."""

import functools
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

import jax

Path = tuple[str, ...]
LOSS: Path = ("(loss)",)
UPDATE: Path = ("(update)",)


def scope_of(path: Path) -> Any:
    """Holds the whole path, since a shared layer can run far from where it belongs."""
    return jax.named_scope(_label(path))


def in_layer_scope(method: Callable[..., Any], args: Any, kwargs: Any, about: Any) -> Any:
    """A Linen interceptor."""
    if about.module.scope is None or about.method_name == "setup":
        return method(*args, **kwargs)
    with scope_of(about.module.path):
        return method(*args, **kwargs)


def layer_finder(paths: Iterable[Path]) -> Callable[[str], Path]:
    """A function that gives the innermost layer in a string of scopes, or the root."""
    labels = {path: _label(path) for path in (*paths, (), LOSS, UPDATE)}

    @functools.cache
    def find(scopes: str) -> Path:
        return max(labels, key=lambda path: (scopes.rfind(labels[path]), not path))

    return find


def _label(path: Path) -> str:
    # XLA's text form and its profiler give other characters meanings of their own.
    return "[" + "/".join(quote(name, safe="() ") for name in path) + "]"
