"""One module for each family of work. Each has `cases()`, which yields `Case`s."""
