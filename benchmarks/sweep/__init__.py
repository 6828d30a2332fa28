"""Times every public layer, loss and op against plain JAX and PyTorch."""
