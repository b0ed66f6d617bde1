"""Pickles, read without running them, and rewritten without disturbing them."""
