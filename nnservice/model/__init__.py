"""Models as data."""

from nnservice.model.builder import Builder, describe
from nnservice.model.enums import Activation, Lifetime, Op, OperandType, Padding
from nnservice.model.graph import Model
from nnservice.model.serial import is_nnapi
from nnservice.model.subgraph import Location, Operand, Operation, Subgraph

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
