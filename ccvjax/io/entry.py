"""`save`, `load` and `convert`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from ccvjax.io import folder, formats, safetensors_file
from ccvjax.io.ccv import keys, store
from ccvjax.io.ccv.pairing import Pairing
from ccvjax.io.formats import PathLike, local
from ccvjax.io.leaves import as_dtype, filled, named_leaves, write_once
from ccvjax.io.matching import Layout, matched
from ccvjax.io.names import Rename, Selection, new_names, under_new_names
from ccvjax.io.structure import structure_of
from ccvjax.io.tensors import Tensor, each_array, require_sound
from ccvjax.io.torch_layout import TorchLayout
from ccvjax.training.selectors import Selector
from ccvjax.training.state import State


def save(
    path: PathLike,
    state: Any,
    *,
    model: Any = None,
    name: str | None = None,
    ids: Mapping[str, str] | None = None,
    skip: Selector | None = None,
    only: Selector | None = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> None:
    """Writes a `State`, or any dict of arrays. If it fails or is killed, `path` is as it was.

    `.safetensors` takes the variables, under names like `params/head/kernel`. `.sqlite3` takes them
    as ccv would have written them, and keeps the other models in the file. A folder takes the whole
    state, optimizer included, and keeps the last three. On several hosts, every process calls this.

    Args:
        model: the model or its `Program`, from which ccv's ids and layouts are derived.
        name: the name to write ccv's model under, as in `__name__[t-0-0]`.
        ids: ccv's ids for some layers or variables, as in `{"head": "t-4"}`.
        skip, only: selectors of the variables to leave out, or to write.
        dtype: the type to store floating-point parameters in.
        progress: whether to show a bar. By default, in a terminal or notebook if it takes long.
    """
    path = local(path)
    format_ = formats.format_to_write(path, is_for_ccv=model is not None)
    if format_ != store.FORMAT:
        _refuse(f"ccv's store, and {path} does not end in .sqlite3", name=name, ids=ids)
    if format_ == folder.FORMAT:
        _refuse(f"a file of weights, and {path} is a folder", skip=skip, only=only, dtype=dtype)
        return folder.write(path, state)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating-point type, got {dtype}.")
    leaves = named_leaves(state)
    pairing = None
    if format_ == store.FORMAT and (model is not None or ids is not None):
        pairing = Pairing(structure_of(model), leaves, ids)
    elif format_ == store.FORMAT and isinstance(state, State):
        raise ValueError("ccv's ids come from the model's structure. Pass model= to save a state.")
    selection = Selection(skip, only, pairing.names() if pairing else leaves)

    def write(tensors: dict[str, Tensor]) -> None:
        tensors = pairing.rows(tensors, selection) if pairing else selection.of(tensors)
        if dtype is not None:
            tensors = as_dtype(tensors, dtype)
        if format_ == safetensors_file.FORMAT:
            return safetensors_file.write(path, tensors, {}, progress)
        outdated = keys.outdated_by(name, tensors) if pairing and not (skip or only) else None
        rows = {keys.key_of(name, id_): tensor for id_, tensor in tensors.items()}
        store.write(path, rows, {}, progress, outdated)

    write_once(leaves, write)


def load(
    path: PathLike,
    like: Any = None,
    *,
    model: Any = None,
    name: str | None = None,
    ids: Mapping[str, str] | None = None,
    layout: str | None = None,
    flattened: Mapping[str, int] | None = None,
    rename: Rename | None = None,
    skip: Selector | None = None,
    only: Selector | None = None,
    tensor_data: PathLike | None = None,
    progress: bool | None = None,
) -> Any:
    """Reads safetensors, a sharded set of them, ccv's store, or a folder of training states.

    It gives `like` with the file's values, in the types and on the devices that `like` has. What is
    missing, extra or misshapen is listed in one error. Without `like` it gives a dict of NumPy
    arrays. Nothing is ever unpickled.

    Args:
        like: a `State`, or any pytree of arrays or of `jax.ShapeDtypeStruct`s.
        model: the model or its `Program`. ccv's ids need it, and it settles PyTorch's layouts.
        name: the name that ccv's model was written under.
        ids: ccv's ids for some layers or variables, in place of the derived ones.
        layout: "torch" takes PyTorch's names and axes.
        flattened: with "torch", `{dense layer: channels}` for each one that reads a flattened
            image, whose channels are last here and were first there.
        rename: from names in the file, or their first parts, to the model's. `*` stands for any
            text. Or a function, which drops a tensor by giving None.
        skip, only: selectors, over the model's paths or the file's names. What they leave out
            keeps the value that it has in `like`.
        tensor_data: s4nnc's external data, if it is not at the path plus `-tensordata`.
        progress: whether to show a bar. By default, in a terminal or notebook if it takes long.

    Raises:
        FileFormatError: the file is damaged, or of a kind that cannot be read.
        ValueError: it does not fit `like`.
    """
    path = local(path)
    if layout not in (None, "flax", "torch"):
        raise ValueError(f'layout must be "torch", "flax" or None, got {layout!r}.')
    if layout != "torch":
        _refuse('layout="torch"', flattened=flattened)
    with contextlib.ExitStack() as files:
        contents = formats.read(path, files, local(tensor_data) if tensor_data else None)
        is_for_a_model = model is not None or isinstance(like, State)
        tensors = keys.under(path, name, contents.tensors, required=is_for_a_model)
        names = new_names(tensors, rename)
        if like is None:
            _refuse("loading into a model, so pass like=", layout=layout, ids=ids)
            selection = Selection(skip, only, [*names, *names.values()])
            taken = {old: new for old, new in names.items() if selection.takes(old, new)}
            return each_array("Loading", under_new_names(tensors, taken), progress, lambda _, x: x)

        def match(leaves: dict[str, Any]) -> dict[str, Tensor]:
            if layout is None and keys.has_ids(names.values()) and not keys.has_ids(leaves):
                if model is None and ids is None:
                    raise ValueError(f"{path} has ccv's ids. Pass model= to match them to layers.")
                pairing = Pairing(structure_of(model), leaves, ids)
                rows = under_new_names(tensors, names)
                selection = Selection(skip, only, [*pairing.names(), *rows])
                return pairing.variables(path, rows, selection)
            _refuse(f"ccv's ids, and {path} has none, so use rename=", ids=ids)
            how = TorchLayout(structure_of(model), leaves, flattened) if layout == "torch" else None
            return matched(path, tensors, names, leaves, (skip, only), how or Layout())

        if isinstance(contents, folder.Saved):
            return contents.filled(like, match, progress)
        return filled(like, match(named_leaves(like)), progress)


def convert(
    source: PathLike,
    target: PathLike,
    *,
    skip: Selector | None = None,
    only: Selector | None = None,
    tensor_data: PathLike | None = None,
    progress: bool | None = None,
) -> None:
    """Copies tensors, decoded and one at a time, to safetensors or ccv's store.

    Names and layouts stay as they are, so either file loads with the same arguments.
    """
    source, target = local(source), local(target)
    format_ = formats.format_to_write(target, is_for_ccv=True)
    if format_ == folder.FORMAT:
        raise ValueError(f"{target} must end in .safetensors or .sqlite3.")
    with contextlib.ExitStack() as files:
        contents = formats.read(source, files, local(tensor_data) if tensor_data else None)
        tensors = Selection(skip, only, contents.tensors).of(contents.tensors)
        require_sound(tensors.values())
        write = store.write if format_ == store.FORMAT else safetensors_file.write
        write(target, tensors, contents.metadata, progress)


def _refuse(purpose: str, **options: Any) -> None:
    for option, value in options.items():
        if value is not None:
            raise ValueError(f"{option}= is for {purpose}.")
