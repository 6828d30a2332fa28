"""Products in which each run of rows has its own expert's kernel."""
