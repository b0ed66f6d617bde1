"""Watches a user's own script in a worker, and explains what its lines did."""
