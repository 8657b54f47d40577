"""What both ends share of the protocol: its names, and errors, arguments and byte orders as protobuf."""

import re
import sys
from typing import NamedTuple

from nnservice import errors
from nnservice.numerics.elements import ByteOrder, ElementType, Shape
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2

LEASE_KEY = "nnservice-lease"
ERROR_KEY = "nnservice-error-bin"
UNKNOWN_LEASE_KEY = "nnservice-unknown-lease"
SIDE_SUFFIX = ".fd"

OMITTED = 0
STAGED = -1

_MAX_ERROR_TEXT = 1500  # gRPC clients refuse a status whose metadata passes 8 KB
_MAX_ERROR_FILES = 400
_KINDS: dict[type, str] = {
    kind: "KIND" + re.sub("(?=[A-Z])", "_", name).upper()
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.Error) and kind is not errors.AlreadyExists
} | {errors.Error: "KIND_UNSPECIFIED"}
_CLASSES = {pb.Error.Kind.Value(name): kind for kind, name in _KINDS.items()}
_ORDERS: dict[int, ByteOrder] = {0: sys.byteorder, 1: "little", 2: "big"}


def pack_error(error: BaseException) -> pb.Error:
    if isinstance(error, MemoryError):
        error = errors.ResourceExhausted(f"out of memory: {error}")
    elif not isinstance(error, errors.Error):
        error = errors.Error(f"{type(error).__name__}: {error}")
    kind = next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)
    text = str(error).encode(errors="backslashreplace")[:_MAX_ERROR_TEXT].decode(errors="ignore")
    files = error.names[:_MAX_ERROR_FILES] if isinstance(error, errors.MissingFiles) else ()
    return pb.Error(kind=kind, message=text, files=files)


def unpack_error(packed: pb.Error) -> errors.Error:
    if packed.kind == pb.Error.KIND_MISSING_FILES:
        return errors.MissingFiles(packed.message, packed.files)
    error: errors.Error = _CLASSES.get(packed.kind, errors.Error)(packed.message)
    return error


def pack_order(order: ByteOrder) -> service_pb2.ByteOrder:
    if order not in ("little", "big"):
        raise errors.InvalidArgument(f"byte order {order!r} is neither 'little' nor 'big'")
    return service_pb2.BYTE_ORDER_BIG if order == "big" else service_pb2.BYTE_ORDER_LITTLE


def unpack_order(packed: int) -> ByteOrder:
    if packed not in _ORDERS:
        raise errors.InvalidArgument(f"{packed} is not a byte order")
    return _ORDERS[packed]


def unpack_type(packed: int, default: ElementType) -> ElementType:
    try:
        return ElementType(packed) if packed else default
    except ValueError:
        raise errors.InvalidArgument(f"{packed} is not an element type") from None


class Rounding(NamedTuple):
    """How the worker converts an argument whose type is not its operand's."""

    mode: str = "ieee"
    scale: float | None = None
    bias: float | None = None

    @classmethod
    def unpack(cls, packed: pb.Conversion) -> "Rounding":
        scale, bias = (getattr(packed, name) if packed.HasField(name) else None for name in ("scale", "bias"))
        return cls(packed.mode or "ieee", scale, bias)


class Argument(NamedTuple):
    """An input or output, in a form that can key a cache."""

    type: ElementType
    shape: Shape = ()
    length: int = 0
    pool: int = STAGED
    """A pool's or buffer's id, OMITTED, or STAGED to be given a place in staging memory."""
    offset: int = 0
    rounding: Rounding | None = None
    spills: bool = False
    """If any output that has this proves too small for its place, they all go to staging memory instead."""

    def pack(self) -> pb.Argument:
        packed = pb.Argument(type=int(self.type), shape=self.shape)  # type: ignore[arg-type]
        if self.pool > OMITTED:
            place = packed.location
            place.pool, place.offset, place.length = self.pool, self.offset, self.length
        if self.rounding:
            packed.conversion.CopyFrom(pb.Conversion(**self.rounding._asdict()))
        return packed
