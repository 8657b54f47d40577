"""An inference daemon in the style of Android's Neural Networks HAL, and its Python client."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this as it loads, so it must be set before any of our modules can import it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nnservice.client import AsyncClient as AsyncClient
    from nnservice.client import Client as Client
    from nnservice.client import Conversion as Conversion
    from nnservice.client.session import InferenceSession as InferenceSession
    from nnservice.errors import Error as Error
    from nnservice.model import Model as Model

# Loaded on first use: a worker must not import gRPC, nor the daemon a model parser.
_HOMES = {
    "AsyncClient": "client",
    "Client": "client",
    "Conversion": "client",
    "InferenceSession": "client.session",
    "Error": "errors",
    "Model": "model",
}


def __getattr__(name: str) -> Any:
    if name in ("errors", "fp16", "testing"):
        return importlib.import_module(f"nnservice.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"nnservice.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'nnservice' has no attribute {name!r}")
