"""The suites for a GPU. Each module has `cases()`."""
