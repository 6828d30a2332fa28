"""The command line."""

import argparse
import importlib
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="ccvjax")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="train, save and reload a small network").set_defaults(
        run=lambda: importlib.import_module("ccvjax.demo").main()
    )
    parser.parse_args(arguments).run()


if __name__ == "__main__":
    main()
