"""Which nodes are to blame when an engine cannot run an ONNX model."""

from collections.abc import Callable

import onnx

from nnservice.engines.interface import Support
from nnservice.engines.onnx.checks import inferred
from nnservice.errors import InvalidModel, Unsupported


def blame(proto: onnx.ModelProto, refusal: str, attempt: Callable[[onnx.ModelProto], object]) -> list[Support]:
    """Try each kind of node alone. If that finds no culprit, every node gets the whole model's refusal."""
    typed = inferred(proto)
    graph = typed.graph
    values = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    own = {(function.domain, function.name) for function in proto.functions}

    def problem(node: onnx.NodeProto) -> str:
        inputs, outputs = (list(dict.fromkeys(filter(None, names))) for names in (node.input, node.output))
        if not all(name in values or name in constants for name in (*inputs, *outputs)):
            known = onnx.defs.has(node.op_type, node.domain) or (node.domain, node.op_type) in own
            return "" if known or node.domain == "com.microsoft" else f"{node.domain}.{node.op_type} is not known"
        alone = onnx.helper.make_graph(
            [node],
            "alone",
            [values[name] for name in inputs if name not in constants],
            [values[name] for name in outputs],
            [constants[name] for name in inputs if name in constants],
        )
        model = onnx.ModelProto(
            ir_version=typed.ir_version, opset_import=typed.opset_import, functions=typed.functions, graph=alone
        )
        try:
            if all(value.type.HasField("tensor_type") for value in (*alone.input, *alone.output)):
                attempt(model)
        except Unsupported as error:
            return str(error)
        except InvalidModel:
            pass  # its subgraphs read values from outside it
        return ""

    def element(name: str) -> int:
        if name in constants:
            return int(constants[name].data_type)
        return int(values[name].type.tensor_type.elem_type) if name in values else 0

    known: dict[object, str] = {}
    problems = []
    for node in graph.node:
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        kind = node.domain, node.op_type, attributes, tuple(map(element, node.input))
        if kind not in known:
            known[kind] = problem(node)
        problems.append(known[kind])
    if not any(problems):
        problems = [refusal] * len(problems)
    return [Support(node.op_type, not text, text) for node, text in zip(graph.node, problems, strict=True)]
