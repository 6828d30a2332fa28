"""Index arithmetic that XLA lowerings and Pallas kernels share."""
