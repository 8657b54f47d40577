"""Bit-exact conversion of whole arrays between float32 and float16."""

from nnservice.numerics.fp16 import narrow, widen

__all__ = ["narrow", "widen"]
