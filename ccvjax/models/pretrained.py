"""`from_pretrained`."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccvjax.io import formats
from ccvjax.io.leaves import filled, named_leaves
from ccvjax.io.matching import Layout, matched
from ccvjax.io.tensors import Tensor, blaming, json_object
from ccvjax.models.blocks import Network
from ccvjax.models.checkpoints import language, vision
from ccvjax.models.checkpoints.config import Config
from ccvjax.models.checkpoints.rules import Family, translated

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_FAMILIES = vision.FAMILIES | language.FAMILIES


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    param_dtype: Any = jnp.float32,
    ignore: Collection[str] = (),
    **changes: Any,
) -> tuple[Network, dict[str, Any]]:
    """A network and its variables, from a checkpoint of `transformers` or `timm`.

    The checkpoint's `config.json` chooses the network. An option there that is not implemented is
    an error, and so is a tensor that is missing or left over. Only safetensors are read.

    Args:
        name_or_folder: a local folder, or a repository on the Hugging Face Hub.
        revision: the repository's branch, tag or commit.
        param_dtype: the type to hold the parameters in, whatever the file has.
        ignore: options in the config that you know to change nothing.
        changes: fields of the network to replace, such as `dtype`, `repeat` or `dropout`. For
            images, `classes=n` gives a new head of zeros, and `classes=None` no head.
    """
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise ValueError(f"param_dtype must be a floating-point type, got {param_dtype}.")
    source = _Source(name_or_folder, revision)
    config = Config(_json(source.file(_CONFIG)), source.name, ignore)
    family = _family(config)
    config.require_all_read()
    if unknown := changes.keys() - vars(family.model).keys():
        raise TypeError(f"{type(family.model).__name__} has no field {sorted(unknown)[0]!r}.")
    model = family.model.clone(**changes)

    like = jax.eval_shape(model.init, jax.random.key(0), family.example)
    like["params"] = jax.tree.map(lambda x: x.update(dtype=param_dtype), like["params"])
    leaves = named_leaves(like)
    with contextlib.ExitStack() as files:
        path = source.weights()
        tensors = translated(formats.read(path, files).tensors, family.rules, path)
        if "classes" in changes:
            tensors = _with_new_head(tensors, leaves)
        elif getattr(model, "tied_head", False):
            tensors = _with_tied_head(tensors, path)
        names = {name: name for name in tensors}
        advice = (
            f"The model is the {type(model).__name__} that {_CONFIG} and your keywords describe."
        )
        chosen = matched(path, tensors, names, leaves, (None, None), Layout(), advice)
        return model, filled(like, chosen, progress=None)


def _family(config: Config) -> Family:
    if "architecture" in config:
        return vision.from_timm(config)
    return config.choice("model_type", _FAMILIES)(config)


def _with_new_head(tensors: dict[str, Tensor], leaves: dict[str, Any]) -> dict[str, Tensor]:
    def zeros(x: Any) -> Tensor:
        return Tensor(x.shape, x.dtype, lambda: np.zeros(x.shape, x.dtype))

    trunk = {name: x for name, x in tensors.items() if not name.startswith("head/")}
    return trunk | {name: zeros(x) for name, x in leaves.items() if name.startswith("params/head/")}


def _with_tied_head(tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """A file may hold a tied table under either of its names, or under both."""
    if head := tensors.pop("head/kernel", None):
        table = Tensor(head.shape[::-1], head.dtype, lambda: head.read().T)
        kept = tensors.setdefault("embedding/embedding", table)
        if kept is not table and not np.array_equal(kept.read(), table.read()):
            raise ValueError(
                f"{path} has a head that differs from its embedding, but its {_CONFIG} ties them. "
                "Pass tied_head=False to use both."
            )
    return tensors


def _json(path: Path) -> dict[str, Any]:
    with blaming(path):
        return json_object(path.read_bytes(), "text")


class _Source:
    """A folder, or a repository whose files are downloaded when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self._revision = os.fspath(name), revision
        self._folder = formats.local(name)
        is_path = not isinstance(name, str) or name.startswith((".", "/", "~"))
        self._is_local = is_path or self._folder.exists()
        if self._is_local and not self._folder.is_dir():
            raise FileNotFoundError(f"{name} is no folder. Pass the one that holds {_CONFIG}.")
        if self._is_local and revision is not None:
            raise ValueError(f"revision= is for a repository, and {name} is a folder.")

    def file(self, name: str) -> Path:
        if not self._is_local:
            return self._downloaded(name)
        if not (self._folder / name).is_file():
            raise FileNotFoundError(f"{self.name} has no {name}.")
        return self._folder / name

    def weights(self) -> Path:
        with contextlib.suppress(FileNotFoundError):
            return self.file(_WEIGHTS)
        try:
            index = self.file(_INDEX)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"Found neither {_WEIGHTS} nor {_INDEX} in {self.name}. A pickle such as "
                "pytorch_model.bin is never read, since loading one can run any code. If you trust "
                "it, load it with its own library and save it again as safetensors."
            ) from error
        homes = _json(index).get("weight_map")
        # The reader of the index refuses whatever else it lists.
        for shard in set(map(str, homes.values())) if isinstance(homes, dict) else ():
            if not self._is_local and shard.endswith(".safetensors") and Path(shard).name == shard:
                self._downloaded(shard)
        return index

    def _downloaded(self, name: str) -> Path:
        try:
            import huggingface_hub as hub
        except ImportError:
            raise ImportError(
                f"{self.name} is no folder here, and downloading it needs huggingface_hub: "
                "pip install huggingface_hub."
            ) from None
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except hub.errors.HFValidationError:
            raise FileNotFoundError(f"{self.name} is no folder, nor a repository's name.") from None
        except hub.errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"Could not get {name} from {self.name}: {error}") from error
