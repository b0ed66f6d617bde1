"""Why a checkpoint will not load, or will surprise."""
