"""Checking a request's input against the model. The daemon does it before it stages one, and a worker as it binds."""

import math

from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.model.limits import MAX_RANK
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import ElementType, Shape


def check_input(spec: TensorSpec, element: ElementType, shape: Shape, length: int, max_bytes: int) -> Shape:
    """Its whole shape, which a request may leave out where the model fixes it. `element` is the type of its bytes."""
    where, shape = f"input {spec.name!r}", spec.check_shape(shape)
    if min(shape, default=0) < 0:
        raise InvalidArgument(f"{where} has shape {list(shape)}, but the model takes {spec}")
    if len(shape) > MAX_RANK or spec.type.nbytes([max(1, extent) for extent in shape]) > max_bytes:
        raise ResourceExhausted(
            f"{where} has shape {list(shape)}; the limits are rank {MAX_RANK} and {max_bytes} bytes"
        )
    strings = element is ElementType.STRING
    needed = 4 * math.prod(shape) if strings else element.nbytes(shape)
    if length < needed or (length > needed and not strings):
        raise InvalidArgument(f"{where} has {length} bytes, but {element}{list(shape)} takes {needed}")
    return shape
