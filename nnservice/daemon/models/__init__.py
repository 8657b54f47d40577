"""Prepared models: their bytes, who holds them, and the compilation cache."""
