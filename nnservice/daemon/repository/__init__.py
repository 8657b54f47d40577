"""The folder given to --models."""
