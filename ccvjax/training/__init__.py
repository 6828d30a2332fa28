"""Losses, metrics, the training state and the loop."""
