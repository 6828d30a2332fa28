"""The progress bar of training, saving and loading."""

import sys
import warnings
from typing import Any

import jax


def progress_bar(progress: bool | None, **options: Any) -> Any:
    """A tqdm bar, on the first host only. `progress=None` shows it in a terminal or a notebook."""
    with warnings.catch_warnings():
        # In a notebook without ipywidgets, tqdm draws the bar as text, which serves as well.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(disable=not progress or jax.process_index() > 0, **options)
