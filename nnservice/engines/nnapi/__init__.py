"""NNAPI models, run as ONNX segments on another engine with NumPy kernels between them."""

from nnservice.engines.nnapi.session import open_nnapi, supported_nnapi

__all__ = ["open_nnapi", "supported_nnapi"]
