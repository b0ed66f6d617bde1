"""Writing checkpoints: remap, export, and the atomic writer under both."""
