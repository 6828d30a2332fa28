"""Pallas kernels for Mosaic GPU and TPU."""
