"""Streams: executions that carry a model's state from one to the next."""

from nnservice.client.streams.handles import AsyncStream, Initial, Stream
from nnservice.client.streams.opening import end_streams

__all__ = ["AsyncStream", "Initial", "Stream", "end_streams"]
