"""Small ONNX models whose constants are packed by hand, so that no library's idea of byte order is trusted."""

import struct

from onnx import TensorProto, helper

# ONNX's type, and struct's and NumPy's code for it.
CODES = {
    TensorProto.FLOAT16: "e",
    TensorProto.FLOAT: "f",
    TensorProto.DOUBLE: "d",
    TensorProto.INT8: "b",
    TensorProto.INT16: "h",
    TensorProto.UINT16: "H",
    TensorProto.INT32: "i",
    TensorProto.UINT32: "I",
    TensorProto.INT64: "q",
    TensorProto.UINT64: "Q",
}


def constant(name, element, dims, values):
    return TensorProto(
        name=name, data_type=element, dims=dims, raw_data=struct.pack(f"<{len(values)}{CODES[element]}", *values)
    )


def model(nodes, inputs, outputs, constants=()):
    """`inputs` and `outputs` map names to a type and a shape."""
    ins, outs = (
        [helper.make_tensor_value_info(name, *kind) for name, kind in side.items()] for side in (inputs, outputs)
    )
    graph = helper.make_graph(nodes, "graph", ins, outs, constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def cast(source, target, shape=("n",)):
    return model([helper.make_node("Cast", ["x"], ["y"], to=target)], {"x": (source, shape)}, {"y": (target, shape)})


def constant_transpose(element, place="initializer"):
    """Gives [[1, 4], [2, 5], [3, 6]]."""
    tensor = constant("w", element, [2, 3], range(1, 7))
    nodes = [helper.make_node("Constant", [], ["w"], value=tensor)] if place == "attribute" else []
    nodes.append(helper.make_node("Transpose", ["w"], ["y"], perm=[1, 0]))
    return model(nodes, {}, {"y": (element, [3, 2])}, [] if place == "attribute" else [tensor])


def pad_into_conv():
    """Pads a row of three with a zero at each end, then convolves it with [1, 10, 100]."""
    nodes = [helper.make_node("Pad", ["x", "pads"], ["padded"]), helper.make_node("Conv", ["padded", "w"], ["y"])]
    constants = [
        constant("pads", TensorProto.INT64, [8], [0, 0, 0, 1, 0, 0, 0, 1]),
        constant("w", TensorProto.FLOAT, [1, 1, 1, 3], [1, 10, 100]),
    ]
    row = (TensorProto.FLOAT, [1, 1, 1, 3])
    return model(nodes, {"x": row}, {"y": row}, constants)
