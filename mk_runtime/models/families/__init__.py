"""A file for each `model_type`, which turns its config into a `ModelSpec`."""
