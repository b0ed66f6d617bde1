"""The tree of tensors."""
