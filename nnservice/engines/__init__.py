"""The engines that run models, behind one interface. Only workers import this package."""

from nnservice.engines.catalogue import installed
from nnservice.engines.inspection import inspect
from nnservice.engines.interface import Options, Run, Session, Support
from nnservice.engines.loading import open_compiled, open_model, open_onnx, supported_operations, warm_up

__all__ = [
    "Options",
    "Run",
    "Session",
    "Support",
    "inspect",
    "installed",
    "open_compiled",
    "open_model",
    "open_onnx",
    "supported_operations",
    "warm_up",
]
