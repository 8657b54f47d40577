"""Models as data."""

from nnservice.model.builder import Builder, describe
from nnservice.model.enums import Activation, Lifetime, Op, OperandType, Padding
from nnservice.model.graph import Location, Model, Operand, Operation, Subgraph
from nnservice.model.serial import is_nnapi

__all__ = [
    "Activation",
    "Builder",
    "Lifetime",
    "Location",
    "Model",
    "Op",
    "Operand",
    "OperandType",
    "Operation",
    "Padding",
    "Subgraph",
    "describe",
    "is_nnapi",
]
