"""A training run: the checkpoints of a folder in order, and each layer's figures through them."""
