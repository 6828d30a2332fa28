"""What the configs and tensors of `transformers` and `timm` mean for our networks."""
