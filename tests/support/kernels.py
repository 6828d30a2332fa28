"""Runs one suite against every backend, and checks kernels where their device is absent.

    @every_backend()
    def test_values(backend):
        attention = backend.bind(ops.attention)

    @pytest.mark.kernel
    def test_the_kernels_build():
        assert_lowers(step, "tpu", q, k, v)
        assert_compiles_for_h100(step, q, k, v)

With JAX_PLATFORMS=cuda the GPU kernels run on the device instead of in the interpreter.
"""

import collections
import contextlib
import dataclasses
import importlib.util
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies

import ccvjax as cx
from tests.support.checks import value_and_gradients

ON_GPU = os.environ.get("JAX_PLATFORMS", "").startswith("cuda")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs JAX_PLATFORMS=cuda")

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3350000000000 device_memory_size: 85000000000
}
"""


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    platform: str | None = None
    interpret: bool = False

    def context(self):
        """Prefers this backend for everything traced inside, layers included."""
        return cx.backend(self.name, self.platform, self.interpret)

    def bind(self, op):
        """`op` on this backend. It raises where the backend cannot serve a call."""

        def bound(*args, **options):
            with self.context():
                return op(*args, backend=self.name, **options)

        return bound


REFERENCE = Backend("reference")
XLA = Backend("xla")
XLA_FOR_GPU = Backend("xla", "cuda")
GPU = Backend("pallas", "cuda", interpret=not ON_GPU)
TPU = Backend("pallas", "tpu", interpret=True)


def every_backend(*backends):
    """Parametrises a test's `backend` over the given `Backend`s, or over all four."""

    def param(backend):
        name = f"{backend.name}-{backend.platform}" if backend.platform else backend.name
        if backend.name in ("reference", "xla"):
            return pytest.param(backend, id=name)
        skip = pytest.mark.skipif(ON_GPU and backend.interpret, reason="interpreted on CPUs")
        return pytest.param(backend, id=name, marks=[pytest.mark.kernel, skip])

    chosen = backends or (REFERENCE, XLA, GPU, TPU)
    return pytest.mark.parametrize("backend", [param(backend) for backend in chosen])


def assert_near(function, formula, *args, tolerance=0.01):
    """Results and gradients are near the formula's in float32, and on a GPU the same each time."""
    results = value_and_gradients(function, *args)
    with jax.default_matmul_precision("highest"):
        expected = value_and_gradients(formula, *(x.astype(np.float32) for x in args))
    for x, e in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert np.linalg.norm(np.asarray(x, np.float32) - e) <= tolerance * np.linalg.norm(e)
    for _ in range(3 * ON_GPU):
        jax.tree.map(np.testing.assert_array_equal, value_and_gradients(function, *args), results)


@contextlib.contextmanager
def raises_race():
    """Expects a data race from the kernels run inside, then lets the interpreters start afresh."""
    from jax._src.dispatch import runtime_tokens
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import tpu as pltpu

    try:
        with pytest.raises(Exception, match="RACE DETECTED"):
            yield
            jax.effects_barrier()
    finally:
        gpu_callbacks.reset_gpu_interpret_mode_state()
        pltpu.reset_tpu_interpret_mode_state()
        runtime_tokens.clear()


def assert_lowers(fn, platform, *args):
    """Lowers `fn` with its kernels for "cuda" or "tpu", and gives the text.

    `args` may be `jax.ShapeDtypeStruct`s. This checks layouts, and shared memory on a GPU.
    """
    with cx.backend("pallas", platform):
        text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    assert {"cuda": "mosaic_gpu", "tpu": "tpu_custom_call"}[platform] in text
    return text


def h100_mesh(devices):
    """H100s that can be compiled for, but run nothing."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs jax-cuda13-plugin")
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=H100, topology=f"1x1x{devices}"
    )
    return jax.sharding.Mesh(np.array(topology.devices), ("data",))


def confusable_arithmetic(ptx):
    """The instructions that repeat, with the same registers, after a `wgmma` has added to one.

    ptxas, from 13.0 to 13.5 at least, can compute such a pair only once.
    """
    readers, stale, repeated = collections.defaultdict(set), set(), []
    for name, operands in re.findall(r"^\s*(?:\{.*; )?([a-z][\w.]*)\s+(.*%.*);", ptx, re.M):
        target, sources = re.match(r"(\{.*?\}|[^,]*)(.*)", operands).groups()
        written, instruction = re.findall(r"%\w+", target), (name, *sources.split(", ")[1:])
        if name.startswith(("add", "sub", "mul", "fma", "cvt", "neg", "max", "min", "ex2")):
            repeated += [instruction] * (instruction in stale)
            for source in instruction[1:]:
                readers[source].add(instruction)
        for register in written:
            if name.startswith("wgmma"):
                stale |= readers[register]
            else:
                stale -= readers.pop(register, set())
    return repeated


def refusing_wrong_iotas():
    """Mosaic counts along the last axis within a register, whichever axis that really holds."""
    from jax.experimental.mosaic.gpu import FragmentedArray, TiledLayout

    foreach = FragmentedArray.foreach

    def checked(array, *args, **options):
        if isinstance(array.layout, TiledLayout) and array.layout.vector_length > 1:
            assert array.layout.vector_dim == -1, "an iota would be wrong in this layout"
        return foreach(array, *args, **options)

    return mock.patch.object(FragmentedArray, "foreach", checked)


def compile_for_h100(fn, *args, devices=1, specs=None):
    """The executable of `fn` for H100s, and the assembler's report on each of its kernels.

    `specs` has a `PartitionSpec` over the axis "data" for each argument; the default replicates.
    A kernel that this process has compiled before gives no report.
    """
    mesh = h100_mesh(devices)

    def placed(tree, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    shapes = [placed(x, spec) for x, spec in zip(args, specs or [P()] * len(args), strict=True)]
    dumps = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    with (
        # First, since importing Mosaic sets a variable that must outlive the patch below.
        refusing_wrong_iotas(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, dumps, MOSAIC_GPU_DUMP_TO=folder),
        cx.backend("pallas", "cuda"),
    ):
        executable = jax.jit(fn).lower(*shapes).compile()
        for path in pathlib.Path(folder).glob("*.ptx"):
            assert not confusable_arithmetic(path.read_text()), path.name
        return executable, [path.read_text() for path in pathlib.Path(folder).glob("*.ptxas")]


def assert_compiles_for_h100(fn, *args, kernels=1, devices=1, specs=None):
    """At least `kernels` kernels compile, with no spill, serialised `wgmma` or all-gather."""
    executable, reports = compile_for_h100(fn, *args, devices=devices, specs=specs)
    assert len(reports) >= kernels
    for report in reports:
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        assert "Performance Loss" not in report, report
    assert "all-gather" not in executable.as_text()
    return executable
