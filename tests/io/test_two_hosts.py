import contextlib
import socket

import jax

import ccvjax as cx
from tests.io.support import assert_same, finished, python
from tests.io.two_hosts import compiled


@contextlib.contextmanager
def two_processes(folder, phase):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"JAX_NUM_CPU_DEVICES": "2", "no_proxy": "127.0.0.1"}
    processes = [
        python("-m", "tests.io.two_hosts", port, index, folder, phase, **settings)
        for index in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()


def test_a_run_that_loses_a_process_resumes_and_states_move_between_one_host_and_two(tmp_path):
    like = compiled().init(jax.random.key(5))
    cx.save(tmp_path / "from one host", like)

    with two_processes(tmp_path, "fail") as (_, lost):
        finished(lost, status=9)
    assert cx.load(tmp_path / "run", like=like).step in (2, 4)
    with two_processes(tmp_path, "resume") as processes:
        for process in processes:
            finished(process)

    straight = cx.load(tmp_path / "straight", like=like)
    assert straight.step == 8
    assert_same(cx.load(tmp_path / "run", like=like), straight)
    assert_same(cx.load(tmp_path / "resumed.safetensors", like=like).params, straight.params)
    assert_same(cx.load(tmp_path / "copy", like=straight), like)
