"""The gated delta rule for Hopper GPUs, in Mosaic GPU."""
