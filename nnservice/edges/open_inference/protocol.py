"""The protocol's messages, datatypes and parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnservice.errors import InvalidArgument, Unsupported
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Bytes, ElementType, encode
from nnservice.v1.foreign import open_inference

pb = open_inference

# Each type's name, and the field of InferTensorContents that holds it.
_DATATYPES = {
    ElementType.BOOL: ("BOOL", "bool_contents"),
    ElementType.UINT8: ("UINT8", "uint_contents"),
    ElementType.UINT16: ("UINT16", "uint_contents"),
    ElementType.UINT32: ("UINT32", "uint_contents"),
    ElementType.UINT64: ("UINT64", "uint64_contents"),
    ElementType.INT8: ("INT8", "int_contents"),
    ElementType.INT16: ("INT16", "int_contents"),
    ElementType.INT32: ("INT32", "int_contents"),
    ElementType.INT64: ("INT64", "int64_contents"),
    ElementType.FLOAT16: ("FP16", ""),
    ElementType.BFLOAT16: ("BF16", ""),
    ElementType.FLOAT32: ("FP32", "fp32_contents"),
    ElementType.FLOAT64: ("FP64", "fp64_contents"),
    ElementType.STRING: ("BYTES", "bytes_contents"),
}
_ELEMENTS = {name: element for element, (name, _) in _DATATYPES.items()}
_KINDS = {bool: "a bool", int: "an integer", str: "a string"}
_REASONS = {
    "classification": "ask for the scores, and rank them in the client",
    "config": "settings come from the model's folder",
    **dict.fromkeys(("sequence_id", "sequence_start", "sequence_end"), "no model keeps state between requests"),
}


def datatype(spec: TensorSpec) -> str:
    if spec.type not in _DATATYPES:
        raise Unsupported(f"{spec.name!r} is {spec}, and the Open Inference Protocol has no such datatype")
    return _DATATYPES[spec.type][0]


def element_of(tensor: Any) -> ElementType:
    if tensor.datatype not in _ELEMENTS:
        raise InvalidArgument(
            f"input {tensor.name!r} has datatype {tensor.datatype!r}; there are {', '.join(_ELEMENTS)}"
        )
    return _ELEMENTS[tensor.datatype]


def raw_contents(tensor: Any) -> Bytes:
    """The bytes of an input that came as typed `contents`."""
    where, element = f"input {tensor.name!r}", element_of(tensor)
    right = _DATATYPES[element][1]
    for field, _ in tensor.contents.ListFields():
        if field.name != right:
            raise InvalidArgument(
                f"{where} has {field.name}, but {tensor.datatype} goes in {right or 'raw_input_contents'}"
            )
    values = getattr(tensor.contents, right)[:] if right else []
    if element is ElementType.STRING:
        return encode(np.array(values, object))
    if right in ("int_contents", "uint_contents"):
        wide = np.array(values, np.int64)
        if (wrong := wide[wide.astype(element.dtype) != wide]).size:
            raise InvalidArgument(f"{where} holds {wrong[0]}, which is outside {tensor.datatype}")
        return encode(wide.astype(element.dtype))
    return encode(np.array(values, element.dtype))


def read_parameters(given: Mapping[str, Any], known: Mapping[str, type], where: str) -> dict[str, Any]:
    """Their values. One that we do not know is refused, since ignoring it could change what the answer means."""
    values = {}
    for key, parameter in given.items():
        if key not in known:
            reason = _REASONS.get(key) or f"it may have {', '.join(known) or 'none'}"
            raise Unsupported(f"{where} has the parameter {key!r}, which is not offered: {reason}")
        choice = parameter.WhichOneof("parameter_choice")
        values[key] = value = choice and getattr(parameter, choice)
        if type(value) is not known[key]:
            raise InvalidArgument(f"{where} has {key} = {value!r}, but it must be {_KINDS[known[key]]}")
        if isinstance(value, int) and value < 0:
            raise InvalidArgument(f"{where} has {key} = {value}, but it cannot be negative")
    return values
