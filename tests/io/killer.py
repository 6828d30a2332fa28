"""Kills processes at random moments while they save again and again: `killer.py PATH...`.

Version n holds n in every element. Forking spares each victim the imports.
"""

import itertools
import os
import random
import signal
import sys
import time

import numpy as np
import orbax.checkpoint  # noqa: F401

import ccvjax as cx


def version(number):
    return {f"tensor {index}": np.full(50_000, number, np.float32) for index in range(6)}


def kill_while_saving(path, fraction):
    reader, writer = os.pipe()
    if not (victim := os.fork()):
        try:
            for number in itertools.count():
                cx.save(path, version(number))
                os.write(writer, b".")
        finally:
            os._exit(1)
    os.close(writer)
    os.read(reader, 1)
    start = time.monotonic()
    os.read(reader, 1)
    time.sleep(fraction * (time.monotonic() - start))
    os.kill(victim, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    random.seed(0)
    for path in sys.argv[1:]:
        kill_while_saving(path, random.uniform(0, 3))
