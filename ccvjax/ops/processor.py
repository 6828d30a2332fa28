"""What the cost rules of the CPU's lowerings need to know about the processor."""

import numpy as np

_EXTENSIONS = np.show_config(mode="dicts")["SIMD Extensions"]
HAS_AVX512 = "X86_V4" in (*_EXTENSIONS.get("baseline", ()), *_EXTENSIONS.get("found", ()))


def in_multiplications(cost: float) -> float:
    """A cost of moving data, from multiplications with AVX-512 to those of this processor."""
    return cost if HAS_AVX512 else cost / 2
