"""ccv's SQLite store: its rows, its codecs, and the ids that it gives a model's tensors."""
