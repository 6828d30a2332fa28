import gc
import os

# Before JAX starts. `make test-gpu` sets JAX_PLATFORMS itself.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# A GPU would multiply float32 as TF32, and its first process would take most of the memory.
if os.environ["JAX_PLATFORMS"] != "cpu":
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "agg")

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10,
    # Shrinking would compile hundreds of programs.
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tracing makes many short-lived objects, and each collection walks them again.
gc.set_threshold(50_000)


@pytest.fixture
def cpu_lowerings(monkeypatch):
    """Chooses lowerings as for a CPU with AVX-512, on whatever device the tests run."""
    import ccvjax as cx

    monkeypatch.setattr("ccvjax.ops.processor.HAS_AVX512", True)
    with cx.backend(None, platform="cpu"):
        yield
