"""ROI align: its entry, its reference and its XLA lowerings."""
