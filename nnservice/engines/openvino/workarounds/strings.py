"""Strings enter and leave a model as three tensors: where each begins, where each ends, and all their bytes.

OpenVINO's own string tensors pass through NumPy's fixed-width text, which turns "a\\0" into "a".
"""

from collections.abc import Sequence

import numpy as np

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import Node, Port
from nnservice.engines.openvino.library import ops
from nnservice.numerics.elements import Array


def parameters(parameter: Node) -> list[Node]:
    """What replaces a parameter of any type."""
    port = parameter.output(0)
    if graph.type_name(port) != "string":
        return [parameter]
    parts = [*(ops.parameter(port.get_partial_shape(), np.int32) for _ in range(2)), ops.parameter([-1], np.uint8)]
    graph.reroute(port, lambda: ops.string_tensor_pack(*parts))
    return parts


def results(port: Port) -> list[Port]:
    """What replaces an output of any type."""
    return list(ops.string_tensor_unpack(port).outputs()) if graph.type_name(port) == "string" else [port]


def split(array: Array) -> list[Array]:
    items = [item.encode(errors="surrogateescape") for item in array.flat]
    offsets = np.cumsum([0, *map(len, items)]).astype(np.int32)
    begins, ends = offsets[:-1].reshape(array.shape), offsets[1:].reshape(array.shape).copy()
    return [begins, ends, np.frombuffer(bytearray().join([*items, b"\0"]), np.uint8)]  # an empty tensor skips the node


def join(parts: Sequence[Array]) -> Array:
    begins, ends, raw = parts[0], parts[1], parts[2].tobytes()
    items = [raw[begin:end].decode(errors="surrogateescape") for begin, end in zip(begins.flat, ends.flat, strict=True)]
    return np.array(items, object).reshape(begins.shape)
