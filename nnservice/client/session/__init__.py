"""ONNX Runtime's `InferenceSession`, as a shell on the client."""

from nnservice.client.session.session import InferenceSession

__all__ = ["InferenceSession"]
