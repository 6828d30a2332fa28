"""Convolution: the checked entry, and a file for each lowering."""
