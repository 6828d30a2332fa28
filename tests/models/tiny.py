"""Tiny checkpoints in the formats of `transformers` and `timm`, and what those compute on them.

`python -m tests.models.record` writes the record: each one's config, its tensors' names and shapes,
and the results. The weights are drawn again from the names, so none needs storing.
"""

import json
import pathlib
import zlib

import numpy as np
from safetensors.numpy import save_file

RECORD = pathlib.Path(__file__).with_name("recorded.json")
VOCAB, NEW_TOKENS = 40, 6
IDS = np.random.RandomState(0).randint(0, VOCAB, (2, 19))


def images(size=32):
    return np.random.RandomState(0).randn(2, size, size, 3).astype(np.float32)


def sample(logits):
    """The few logits that are recorded."""
    return np.asarray(logits)[:, -1, :12] if logits.ndim == 3 else np.asarray(logits)[:, :12]


def recorded(name):
    return json.loads(RECORD.read_text())[name]


def weights(shapes):
    def draw(name, shape):
        x = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if name.endswith("num_batches_tracked"):
            return np.zeros(shape, np.int64)
        if len(shape) == 1:
            x = x / 2 + name.endswith(("weight", "running_var"))
        else:
            x *= np.sqrt(3 / np.prod(shape[1:]))
        return x.astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def checkpoint(folder, name, **changes):
    """Writes a recorded checkpoint, with some of its options changed."""
    record = recorded(name)
    return write(folder, record["config"] | changes, weights(record["shapes"]))
