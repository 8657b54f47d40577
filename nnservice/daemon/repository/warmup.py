"""The inputs on which a model runs before it is served."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnservice.daemon.repository.config.tensors import ELEMENTS, Interface
from nnservice.errors import InvalidArgument, InvalidModel
from nnservice.model.signature import Signature, index_of
from nnservice.numerics.elements import Array, ElementType, Shape, decode
from nnservice.numerics.samples import generate
from nnservice.state.pairs import zeros

MAX_BYTES = 256 << 20


def made_up(signature: Signature, interface: Interface) -> dict[str, Array] | None:
    """Each free extent is 1, unless the config fixes it. None if that would be too large."""
    shapes = {spec.name: _smallest(spec.shape) for spec in signature.inputs if not spec.optional}
    for tensor in interface.inputs:
        if (name := signature.inputs[tensor.index].name) in shapes:
            shapes[name] = tensor.to_model(_smallest(tensor.shape))
    specs = [spec for spec in signature.inputs if spec.name in shapes]
    if sum(spec.type.nbytes(shapes[spec.name]) for spec in specs) > MAX_BYTES:
        return None
    return {spec.name: generate(spec.type, shapes[spec.name]) for spec in specs}


def configured(
    sample: Any, batched: bool, signature: Signature, interface: Interface, read: Callable[[str], bytes]
) -> dict[str, Array]:
    """The inputs of one of a config's `model_warmup` samples. `read` gives the contents of a data file."""
    arrays, declared = {}, {tensor.index: tensor for tensor in interface.inputs}
    for name, given in sample.inputs.items():
        index = index_of(signature.inputs, name, "input")
        spec, rows = declared.get(index, signature.inputs[index]), max(1, sample.batch_size) if batched else 1
        shape = (rows,) * batched + tuple(given.dims)
        if ELEMENTS.get(given.data_type) != spec.type or min(shape, default=0) < 0 or not spec.admits(shape):
            raise InvalidModel(f"input {name!r} has another data_type or dims than the model's {spec}")
        if spec.type.nbytes(shape) > MAX_BYTES:
            raise InvalidModel(f"input {name!r} has more than {MAX_BYTES} bytes")
        try:
            row = _row(given, spec.type, tuple(given.dims), read)
        except InvalidArgument as error:
            raise InvalidModel(f"input {name!r}: {error}") from None
        inner = declared[index].to_model(shape) if index in declared else shape
        arrays[signature.inputs[index].name] = np.broadcast_to(row, shape).reshape(inner)
    for index, spec in enumerate(signature.inputs):
        if spec.name not in arrays and not spec.optional:
            if index in declared:
                raise InvalidModel(f"input {spec.name!r} is missing")
            arrays[spec.name] = zeros(spec.type, _smallest(spec.shape))  # a sequence's state or control input
    return arrays


def _smallest(shape: tuple[int | str, ...] | None) -> Shape:
    return tuple(1 if isinstance(extent, str) else extent for extent in shape or ())


def _row(given: Any, element: ElementType, shape: Shape, read: Callable[[str], bytes]) -> Array:
    if given.input_data_file:
        return decode(read(given.input_data_file), element, shape)
    if given.random_data:
        return generate(element, shape)
    return np.full(shape, "" if element is ElementType.STRING else 0, element.dtype)
