"""A training run in the window: its list, its grid, and the way from one checkpoint to the next."""
