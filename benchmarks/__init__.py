"""Benchmarks of ccvjax beside its peers. Run `python -m benchmarks --help`."""
