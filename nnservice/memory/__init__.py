"""Pools, sealed files and fences."""
