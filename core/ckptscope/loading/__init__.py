"""Running, comparing and predicting loads, from outside the worker."""
