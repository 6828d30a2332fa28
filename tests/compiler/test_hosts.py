"""Two real processes on loopback. Each runs `worker`."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close
from tests.support.programs import examples, mlp, started

X, Y = examples(19)
# The rows of each process in each batch: even shares, uneven ones, and one process alone.
SHARES = [(range(4), range(4, 8)), (range(8, 12), range(12, 15)), (range(15, 19), range(0))]

PROGRAM = """
import sys
import ccvjax, jax
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate",
    shutdown_timeout_seconds=2,
)
from tests.compiler.test_hosts import worker
worker(rank)
"""


def train(batches, **options):
    program, state = started(mlp(L.BatchNorm(), L.Dropout(0.2)), X[:4], **options)
    batches = [(X[rows], Y[rows]) for rows in batches if rows]
    state, _ = program.step(state, *batches[0])
    state, _ = program.fit(state, batches, epochs=2, progress=True)
    whole = jax.jit(lambda params: params, out_shardings=state.step.sharding)(state.params)
    values = [x.tolist() for x in cx.get_parameters(whole).values()]
    return program, state, [*values, program.evaluate(state, batches)["loss"]]


def worker(rank):
    own = [list(shares[rank]) for shares in SHARES]
    program, state, results = train(own, devices="all", shard_params=True)
    try:
        program.fit(state, [(X, Y)] if rank == 0 else [])
    except ValueError as error:
        print(json.dumps([results, str(error)]), flush=True)

    def die(state, history):
        if rank == 1:
            os._exit(9)

    program.fit(state, (X[:4], Y[:4]), epochs=3, callback=die, progress=False)


@pytest.fixture(scope="module")
def processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    started = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, address, str(rank)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        return [(*process.communicate(timeout=240), process.returncode) for process in started]
    finally:
        for process in started:
            process.kill()


def printed(stdout, stderr, _):
    lines = [line for line in stdout.splitlines() if line.startswith("[[")]
    assert lines, stderr
    return json.loads(lines[0])


def test_two_processes_with_uneven_shares_end_with_the_numbers_of_one(processes):
    expected = train([[*first, *second] for first, second in SHARES])[2]
    for process in processes:
        assert_close([np.array(x) for x in printed(*process)[0]], [np.array(x) for x in expected])


def test_only_the_first_shows_progress(processes):
    assert ["6/6" in stderr or "step/s" in stderr for _, stderr, _ in processes] == [True, False]


def test_a_process_without_data_is_an_error_in_both(processes):
    assert {printed(*process)[1] for process in processes} == {"The processes [1] have no data."}


def test_when_one_is_killed_the_other_stops_with_an_error(processes):
    assert processes[1][2] == 9
    assert processes[0][2] != 0
