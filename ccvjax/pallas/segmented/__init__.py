"""Kernels for the segmented operations. Each device has the same two functions.

`multiply(terms, runs, ...)` takes terms `(x, kernels)`. Its i-th product is the sum over the terms
of `x @ kernels[i][e]`, or of `x @ kernels[i][e].T` if `transposed`. Given `weights`, the two
products are a gate and an up projection, and it returns the first `outputs` of
`(swiglu, gate, up)`.

`kernel_gradients(x, gs, runs, experts)` gives each `x.T @ g` over the rows of each expert.

Hopper also has `gated_gradient`, which the mixture layer uses.
"""
