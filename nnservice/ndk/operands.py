"""Operand types as C describes them, and the arithmetic of dimensions that may be unknown."""

import functools
from dataclasses import replace

from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.model import Lifetime, Model, Op, Operand, OperandType, Operation, Subgraph
from nnservice.model.validation import validate
from nnservice.ndk.exports import Pointer, items
from nnservice.numerics.elements import Shape

MAX_BYTES = (1 << 32) - 1  # Android counts a tensor's bytes in 32 bits
_VALID = Subgraph((Operand(OperandType.INT32, (), Lifetime.SUBGRAPH_OUTPUT),), (Operation(Op.ABS, (), (0,)),), (), (0,))


def read_type(given: Pointer) -> Operand:
    """A checked ANeuralNetworksOperandType."""
    return _checked_type(given.type, items(given.dimensions, given.dimensionCount), given.scale, given.zeroPoint)


@functools.lru_cache(1024)  # many programs pass the same type for every execution
def _checked_type(code: int, dims: Shape, scale: float, zero_point: int) -> Operand:
    operand = stand_in = Operand(OperandType(code), dims, scale=scale, zero_point=zero_point)
    # Later calls complete these two types. What is known of them so far obeys the same rules as the stand-in.
    if operand.type is OperandType.SUBGRAPH:
        stand_in = replace(operand, lifetime=Lifetime.SUBGRAPH, subgraph=1)
    elif operand.type is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL:
        stand_in = replace(operand, dims=(1, *dims), channel_scales=(1.0,))
    check(stand_in, "the type")
    return operand


def check(operand: Operand, what: str) -> None:
    """By the daemon's rules, which are applied to a graph that is valid apart from this operand."""
    if operand.type is not OperandType.SUBGRAPH:
        operand = replace(operand, lifetime=Lifetime.NO_VALUE, data=None)
    graph = _VALID.operands[0], operand
    try:
        validate(Model((replace(_VALID, operands=graph), _VALID)), MAX_BYTES)
    except (InvalidArgument, ResourceExhausted) as error:
        raise InvalidArgument(f"{what}: {str(error).removeprefix('operand 1: ')}") from None


def size_of(operand: Operand) -> int | None:
    """In bytes, if its shape is known."""
    shape = operand.fixed_shape
    return None if shape is None else operand.type.element.nbytes(shape)


def narrowed(operand: Operand, dims: Shape) -> Operand:
    """The operand, with what `dims` adds to its dimensions. Neither may contradict the other."""
    if not dims or dims == operand.dims:
        return operand
    known = operand.dims or (0,) * len(dims) * operand.type.is_tensor
    if len(known) != len(dims) or any(a and b and a != b for a, b in zip(known, dims, strict=True)):
        raise InvalidArgument(f"dimensions {list(dims)} do not fit {operand}")
    return replace(operand, dims=tuple(a or b for a, b in zip(known, dims, strict=True)))


def require_same_type(first: Operand, second: Operand) -> None:
    """Apart from their dimensions."""
    for field in ("type", "scale", "zero_point", "channel_scales", "channel_dim"):
        if (ours := getattr(first, field)) != (theirs := getattr(second, field)):
            raise InvalidArgument(f"the operands differ in their {field.replace('_', ' ')}: {ours} and {theirs}")
