"""The window. It parses no file and imports no torch: a service does the work."""
