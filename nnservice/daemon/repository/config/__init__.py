"""Triton's config.pbtxt: reading it, and checking it against the model."""
