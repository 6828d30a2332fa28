"""Trains a convolutional network on handwritten digits. `NOTICE` credits the data."""

import importlib.resources
import pathlib
import tempfile
import time

import jax
import numpy as np
import optax

import ccvjax as cx
from ccvjax import layers as L

Examples = tuple[np.ndarray, np.ndarray]


def digits() -> tuple[Examples, Examples]:
    """`(x, y), (x_test, y_test)`: 1,408 and 389 images `[8, 8, 1]` from 0 to 1, with labels."""
    with (importlib.resources.files(__name__) / "digits.npz").open("rb") as file:
        data = np.load(file)
        images, labels = data["images"][..., None] / np.float32(16), data["labels"].astype(np.int32)
    train, test = np.split(np.random.default_rng(0).permutation(len(images)), [1408])
    return (images[train], labels[train]), (images[test], labels[test])


def main() -> None:
    start = time.perf_counter()
    (x, y), (x_test, y_test) = digits()
    batch_size, epochs = 64, 15
    model = cx.Sequential([
        L.Conv(32, (3, 3), padding="same"), L.BatchNorm(), L.ReLU(),
        L.Conv(64, (3, 3), padding="same"), L.BatchNorm(), L.ReLU(), L.MaxPool((2, 2)),
        L.Flatten(), L.Dropout(0.2), L.Dense(10, name="head"),
    ])  # fmt: skip
    program = cx.compile(
        model,
        x[:batch_size],
        loss=cx.losses.softmax_cross_entropy,
        optimizer=optax.adamw(optax.cosine_decay_schedule(3e-3, epochs * len(x) // batch_size)),
        metrics={"accuracy": cx.metrics.accuracy},
    )
    print(program.summary(), end="\n\n")
    fresh = program.init(jax.random.key(0))
    state, history = program.fit(fresh, (x, y), batch_size=batch_size, epochs=epochs)
    if history.interrupted:
        return
    print(f"Training loss: {history['loss'][0]:.4f} at first, {history['loss'][-1]:.4f} at last")

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "digits.safetensors")
        cx.save(path, state)
        reloaded = cx.load(path, like=fresh)
    predictions = np.asarray(program.predict(reloaded, x_test)).argmax(-1)
    print(f"Saved and reloaded. Predicted {predictions[:10]}, labelled {y_test[:10]}")
    accuracy = np.mean(predictions == y_test)
    print(f"Test accuracy: {accuracy:.2%} on {len(x_test)} held-out images")
    print(f"Time: {time.perf_counter() - start:.1f} s")
