"""Pools, descriptor passing and channels."""
