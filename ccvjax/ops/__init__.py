"""Pure functions on arrays."""

from ccvjax.ops.lssc import lssc_compress, lssc_decompress

__all__ = ["lssc_compress", "lssc_decompress"]
