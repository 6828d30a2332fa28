"""Reads recorded cases. README.md describes their format."""

import dataclasses
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from safetensors import safe_open

# ccv's codes for element types.
DATATYPES = {
    0x01000: jnp.uint8,
    0x02000: jnp.int32,
    0x04000: jnp.float32,
    0x20000: jnp.float16,
    0x80000: jnp.bfloat16,
}


def data_folder(kind):
    """The folder of "layers" or "checkpoints", in the data that `CCVJAX_CONFORMANCE` names."""
    root = Path(os.environ.get("CCVJAX_CONFORMANCE") or Path(__file__).parent / "data")
    return root / kind if (root / kind).is_dir() or kind != "layers" else root


def read(path):
    """A case's description, and its tensors as `{kind: {index: array}}`."""
    tensors = {}
    with safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            kind, index = name.split(".")
            tensors.setdefault(kind, {})[int(index)] = file.get_tensor(name)
        return json.loads(file.metadata()["case"]), tensors


@dataclasses.dataclass
class Call:
    """One call of a ccv layer. Its tensors are in ccv's order and layout."""

    case: dict
    inputs: list
    params: list
    # A translation leaves the state after the call here.
    state: list

    @property
    def format(self):
        return self.case["format"] or "NHWC"

    def run(self, layer, *inputs, params=None, **options):
        """The result of `layer` on these inputs, or else on the case's own."""
        return layer.apply(
            {"params": params or {}},
            *(inputs or self.inputs),
            train=not self.case["is_test"],
            rngs={"dropout": jax.random.key(0)},
            **options,
        )

    def named(self, *names, **changes):
        """The parameters under ccvjax's names, each changed by the function given for its name."""
        pairs = zip(names, self.params, strict=False)
        return {name: changes.get(name, jnp.asarray)(value) for name, value in pairs}


def batched(function, x, rank=4):
    """`function(x)`, with a batch axis added and removed if `x` has fewer than `rank` axes."""
    return function(x) if x.ndim >= rank else function(x[None])[0]
