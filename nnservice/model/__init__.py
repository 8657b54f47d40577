"""Models as data."""

from nnservice.model.enums import Activation, Lifetime, Op, OperandType, Padding
from nnservice.model.graph import Location, Model, Operand, Operation, Subgraph

__all__ = [
    "Activation",
    "Lifetime",
    "Location",
    "Model",
    "Op",
    "Operand",
    "OperandType",
    "Operation",
    "Padding",
    "Subgraph",
]
