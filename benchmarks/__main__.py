"""Runs benchmark suites. A ratio above 1 means that ccvjax is faster."""

import argparse
import importlib
import os
import pkgutil

import jax
import torch

from benchmarks import gpu, harness, suites


def main() -> None:
    package = gpu if harness.on_gpu() else suites
    names = [x.name for x in pkgutil.iter_modules(package.__path__) if x.name[0] != "_"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("-k", default="", help="run only the cases whose name contains this")
    arguments = parser.parse_args()

    torch.set_num_threads(os.cpu_count() or 1)
    print(f"jax {jax.__version__}, torch {torch.__version__}, {jax.devices()[0].device_kind}")
    for name in arguments.suites or names:
        for case in importlib.import_module(f"{package.__name__}.{name}").cases():
            if arguments.k in case.name:
                print(harness.compare(case), flush=True)


if __name__ == "__main__":
    main()
