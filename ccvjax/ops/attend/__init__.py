"""Scaled dot-product attention: the entry, the reference and the lowerings."""
