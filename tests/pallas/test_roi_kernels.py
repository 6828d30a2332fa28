"""ROI align's kernels build for their devices. Their values are checked with the other backends."""

import pathlib
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from ccvjax import ops
from tests.support import kernels
from tests.support.kernels import TPU, assert_compiles_for_h100, assert_lowers

pytestmark = pytest.mark.kernel


def detector_step(dtype, bins, ratio, sizes):
    """A step that pools 1,000 boxes on each of 4 images, and its arguments' shapes."""

    def step(maps, boxes, level):
        def loss(maps):
            scales = [size / 800 for size in sizes]
            options = {"level": level, "spatial_scale": scales, "sampling_ratio": ratio}
            return (ops.roi_align(maps, boxes, bins, backend="pallas", **options) ** 2).sum()

        return jax.grad(loss)(maps)

    shape = jax.ShapeDtypeStruct
    maps = [shape((4, size, size + 9, 256), dtype) for size in sizes]
    return step, maps, shape((4, 1000, 4), jnp.float32), shape((4, 1000), jnp.int32)


DETECTORS = [(jnp.float32, 7, None, [200]), (jnp.bfloat16, 14, 2, [100, 50])]


@pytest.mark.parametrize("detector", DETECTORS)
def test_the_tpu_kernels_lower(detector):
    step, *args = detector_step(*detector)
    assert assert_lowers(step, "tpu", *args).count("@tpu_custom_call") == 1 + len(args[0])


@pytest.mark.parametrize("detector", DETECTORS)
def test_the_gpu_kernels_compile_for_an_h100(detector):
    step, *args = detector_step(*detector)
    assert_compiles_for_h100(step, *args, kernels=2)


def test_four_h100s_each_keep_to_their_own_images():
    step, *args = detector_step(jnp.float16, 2, None, [30])
    assert_compiles_for_h100(step, *args, kernels=2, devices=4, specs=[P("data")] * 3)


@pytest.mark.parametrize(
    ("boxes", "bins", "reason"), [(1, 64, "VMEM"), (50000, 7, "scalar memory")]
)
def test_the_tpu_kernel_refuses_what_it_cannot_hold(boxes, bins, reason):
    with pytest.raises(ValueError, match=reason):
        TPU.bind(ops.roi_align)(np.ones((1, 8, 8, 256)), np.ones((boxes, 4)), bins)


def compile_for(major, minor):
    """Compiles both passes for another compute capability, in a process that compiles no other."""
    from jax.experimental.mosaic.gpu import utils

    features = " feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    card = kernels.H100.replace(
        "major: 9 feature_extension: ACCELERATED_FEATURES",
        f"major: {major} minor: {minor}{features}",
    )
    with (
        mock.patch.object(kernels, "H100", card),
        mock.patch.object(utils, "_infer_arch", lambda: (major, minor)),
    ):
        _, reports = kernels.compile_for_h100(*detector_step(jnp.bfloat16, 7, None, [50]))
    assert len(reports) == 2
    for report in reports:
        assert f"sm_{major}{minor}" in report and " 0 bytes spill stores" in report, report


@pytest.mark.skipif(kernels.ON_GPU, reason="a real device decides the architecture")
def test_the_gpu_kernels_compile_for_ampere():
    pytest.importorskip("jax_cuda13_plugin")
    script = "from tests.pallas.test_roi_kernels import compile_for; compile_for(8, 0)"
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=pathlib.Path(__file__).parents[2]
    )
