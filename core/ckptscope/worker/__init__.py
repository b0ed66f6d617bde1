"""All that imports torch. It runs in the user's Python, so it needs only torch and the standard library."""
