"""Leases, the model table, supervision, limits and metrics."""
