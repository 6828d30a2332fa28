"""`compile` and `Program`."""
