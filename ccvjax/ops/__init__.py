"""Pure functions on arrays."""

__all__ = []
