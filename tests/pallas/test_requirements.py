import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import ccvjax as cx
from ccvjax.pallas.requirements import (
    AMPERE_AND_LATER,
    HOPPER,
    gpu_obstacle,
    tpu_obstacle,
    vmem_bytes,
)


def test_importing_the_package_does_not_import_pallas():
    script = "import sys, ccvjax; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("found", "served"),
    [("7.5", []), ("8.6", [AMPERE_AND_LATER]), ("9.0", [HOPPER, AMPERE_AND_LATER]),
     ("12.0", [AMPERE_AND_LATER]), ("gfx942", [])],
)  # fmt: skip
def test_a_kernel_serves_only_its_compute_capabilities(monkeypatch, found, served):
    card = SimpleNamespace(platform="gpu", compute_capability=found, device_kind="this card")
    monkeypatch.setattr(jax, "devices", lambda: [card])
    for family in (HOPPER, AMPERE_AND_LATER):
        reason = gpu_obstacle(family)
        assert reason is None if family in served else f"this card has {found}" in reason
        with cx.backend("pallas", interpret=True):
            assert gpu_obstacle(family) is None


def test_vmem_counts_whole_tiles_and_two_of_each_block():
    assert vmem_bytes(scratch=[((3, 9, 1), jnp.float32)]) == 3 * 16 * 128 * 4
    assert vmem_bytes(blocks=[((130,), jnp.bfloat16)]) == 2 * 16 * 256 * 2
    assert tpu_obstacle(vmem_bytes([((1024, 1024), jnp.float32)])) is None
    assert "16.0 MiB of VMEM" in tpu_obstacle(vmem_bytes([((2048, 1024), jnp.float32)]))
