"""Tensor values, read a block at a time with NumPy."""
