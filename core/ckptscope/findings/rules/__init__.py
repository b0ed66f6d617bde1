"""One module a kind of finding. Each has `ORDER`, and `find(subject)`, which yields findings."""
