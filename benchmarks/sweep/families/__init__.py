"""The tables of the sweep. Each module has a `works()` that yields `Work`s."""
