"""The command line."""

import argparse
import contextlib
import importlib
import importlib.metadata
import math
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
from rich.cells import cell_len, set_cell_size
from rich.filesize import decimal

from ccvjax import context
from ccvjax.io import formats
from ccvjax.io.entry import convert
from ccvjax.io.tensors import Tensor
from ccvjax.ops.dispatch import PROVEN_KERNELS

_PACKAGES = ("ccvjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "safetensors", "numpy")
_KERNEL_BACKENDS = {"cuda": ("pallas", "cudnn"), "tpu": ("pallas",)}


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    run = options.pop("run")
    try:
        run(**options)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.close()
    except (OSError, ValueError, TypeError) as error:
        sys.exit("\n".join([f"ccvjax: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ccvjax", description="ccv's models, compiled on JAX.")
    parser.set_defaults(run=parser.print_help)
    commands = parser.add_subparsers(metavar="COMMAND")

    def command(name: str, run: object, purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(run=run)
        return subparser

    command("demo", _demo, "train, save and reload a small network")
    command("info", _info, "print versions, devices and their backends")
    listing = command("inspect", _inspect, "list the tensors in a file or a training state")
    listing.add_argument("path", type=Path, metavar="FILE")
    copying = command("convert", convert, "copy tensors between ccv's store and safetensors")
    copying.add_argument("source", metavar="IN")
    copying.add_argument("target", metavar="OUT", help="ends in .safetensors or .sqlite3")
    for option, verb in [("--only", "copy only"), ("--skip", "leave out")]:
        copying.add_argument(option, action="append", metavar="GLOB", help=f"{verb} these tensors")
    for reader in (listing, copying):
        purpose = "s4nnc's external data, if it is not at the path plus -tensordata"
        reader.add_argument("--tensor-data", type=Path, metavar="PATH", help=purpose)
    return parser


def _demo() -> None:
    importlib.import_module("ccvjax.demo").main()


def _info() -> None:
    _print_table([("python", platform.python_version()), *((x, _version(x)) for x in _PACKAGES)])
    kind = context.platform()
    proven = {backend for _, backend, where in PROVEN_KERNELS if where == kind}
    kernels = [x if x in proven else f"{x} (on request)" for x in _KERNEL_BACKENDS.get(kind, ())]
    backends = ", ".join(["reference", "xla", *kernels])
    print()
    devices = [(f"{x.platform}:{x.id}", x.device_kind, backends) for x in jax.devices()]
    _print_table([("device", "kind", "backends"), *devices])


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _inspect(path: Path, tensor_data: Path | None) -> None:
    with contextlib.ExitStack() as files:
        contents = formats.read(path, files, tensor_data)
    tensors = contents.tensors.values()
    print(f"{path}: {contents.format}")
    for key, value in contents.metadata.items():
        print(_printable(f"{key}: {value:.200}"))
    rows = [
        (name, str(list(x.shape)), x.dtype.name, x.codec, decimal(_stored(x)))
        for name, x in contents.tensors.items()
    ]
    print()
    _print_table([("tensor", "shape", "type", "codec", "size"), *rows])
    sound = [x for x in tensors if not x.fault]
    print(
        f"\n{len(tensors)} tensors, {sum(math.prod(x.shape) for x in sound):,} elements, "
        f"{decimal(sum(map(_stored, sound)))} stored, "
        f"{decimal(sum(x.nbytes for x in sound))} decoded"
    )
    if faults := [_printable(str(x.fault)) for x in tensors if x.fault]:
        raise ValueError("\n  ".join([f"{len(faults)} of them cannot be read:", *faults]))


def _stored(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.stored_bytes is None else tensor.stored_bytes


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """One line for each row, however narrow the terminal, so that it can be searched."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def _printable(text: str) -> str:
    """A name from a file must not steer the terminal, nor fail in its encoding."""
    text = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


if __name__ == "__main__":
    main()
