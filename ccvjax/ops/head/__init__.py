"""An output head and its cross-entropy, without ever holding all the logits."""
