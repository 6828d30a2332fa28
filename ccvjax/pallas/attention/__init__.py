"""Attention kernels. Each platform's module has `forward` and `backward`, with one signature.

`forward(q, k, v, sinks, pattern, scale=, interpret=)` gives the output and, for each query, the
base-2 logarithm of its softmax's denominator, which is ∞ where the query sees nothing.
`backward(q, k, v, g, log_total, delta, pattern, scale=, interpret=)` gives dq, dk and dv, where
`delta = ⟨out, g⟩`. Both are `[batch, head, query]`. The caller has zeroed any padding.
"""
