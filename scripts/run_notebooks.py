"""Runs notebooks from top to bottom, and fails at the first error.

python -m scripts.run_notebooks [--save] [NOTEBOOK ...]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"


def run(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, coalesce_streams=True, record_timing=False, store_widget_state=False
    )
    with tempfile.TemporaryDirectory() as sockets:
        if os.name == "posix":  # The kernel warns about unencrypted TCP.
            client.config.KernelManager.update(transport="ipc", ip=f"{sockets}/kernel")
        client.execute(cwd=path.parent)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # A progress bar shows only while its kernel lives.
            cell.outputs = [x for x in cell.outputs if WIDGET not in x.get("data", {})]
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--save", action="store_true", help="store the new outputs")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        start = time.perf_counter()
        notebook = run(path)
        if arguments.save:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
