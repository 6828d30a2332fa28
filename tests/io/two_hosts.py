"""One of two processes that train together: `two_hosts.py PORT PROCESS FOLDER PHASE`."""

import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import ccvjax as cx
from ccvjax import layers as L
from tests.io.support import assert_same, random

X, Y = random(16, 4), np.arange(16) % 2


def compiled(**options):
    model = cx.Sequential([L.Dense(4), L.Dropout(0.3), L.Dense(2)])
    loss, optimizer = cx.losses.softmax_cross_entropy, optax.sgd(0.1, momentum=0.9)
    return cx.compile(model, X[:8], loss=loss, optimizer=optimizer, **options)


def main(port, process, folder, phase):
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    program = compiled(devices="all", shard_params=True)
    start = program.init(jax.random.key(0))
    share = X[process::2], Y[process::2]

    def fit(**options):
        return program.fit(start, share, batch_size=4, epochs=4, **options)[0]

    def lose_a_process(state, history):
        if process == 1 and len(history["loss"]) == 2:
            os._exit(9)

    if phase == "fail":
        fit(checkpoint=folder / "run", callback=lose_a_process)
        time.sleep(600)
    steps = []
    resumed = fit(checkpoint=folder / "run", callback=lambda x, _: steps.append(int(x.step)))
    assert steps in ([4, 6, 8], [6, 8]), steps
    cx.save(folder / "resumed.safetensors", resumed)
    cx.save(folder / "straight", fit())
    cx.save(folder / "copy", cx.load(folder / "from one host", like=start))
    weights = cx.load(folder / "resumed.safetensors", like=start)
    shares = jax.tree.map(lambda x: x.addressable_data(0), (weights.params, resumed.params))
    assert_same(*shares)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
