"""Batch, layer, RMS and group normalisation."""
