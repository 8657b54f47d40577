"""Small models for the engine tests, and ways to open them in this process."""

import sys

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as tfl

from nnservice.engines import Options, open_model
from nnservice.memory.sealed import MAIN, SealedFile

sys.modules["openvino_telemetry"] = None


def parse(text, opset=21, ir=10, domains="", **constants):
    """A model from ONNX's text form of its graph, with arrays as initialisers."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{domains}]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model


def files_of(model, others=None):
    main = model if isinstance(model, bytes) else model.SerializeToString()
    return {name: SealedFile.of([data]) for name, data in {MAIN: main, **(others or {})}.items()}


def load(model, others=None, **options):
    return open_model(files_of(model, others), Options(**options))


def floats(*values):
    return np.array(values, np.float32)


class Slots(list):
    """One slot for each output of a session. `given` holds the arrays that they last gave."""

    def __init__(self, session):
        self.given = [None] * len(session.outputs)
        super().__init__(self._slot(index, spec) for index, spec in enumerate(session.outputs))

    def _slot(self, index, spec):
        def slot(shape):
            self.given[index] = np.full(shape, 99, spec.type.dtype)
            return self.given[index]

        return slot

    def hold(self, results):
        return all(result is given for result, given in zip(results, self.given, strict=True))


def tflite(tensors, operators, inputs, outputs, edit=None):
    """Tensors are (name, shape, type, constant or None), and operators (name, inputs, outputs, options)."""
    model, graph = tfl.ModelT(), tfl.SubGraphT()
    model.version, model.subgraphs, model.buffers, model.operatorCodes = 3, [graph], [tfl.BufferT()], []
    graph.tensors, graph.operators, graph.inputs, graph.outputs = [], [], inputs, outputs
    for name, shape, kind, value in tensors:
        tensor = tfl.TensorT()
        tensor.name, tensor.type = name, getattr(tfl.TensorType, kind)
        tensor.shape, tensor.shapeSignature = [abs(extent) for extent in shape], shape
        if value is not None:
            tensor.buffer = len(model.buffers)
            model.buffers.append(tfl.BufferT())
            model.buffers[-1].data = np.frombuffer(value.tobytes(), np.uint8)
        graph.tensors.append(tensor)
    for name, reads, writes, options in operators:
        code, operator = tfl.OperatorCodeT(), tfl.OperatorT()
        code.builtinCode = getattr(tfl.BuiltinOperator, name, tfl.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = name if code.builtinCode == tfl.BuiltinOperator.CUSTOM else None
        operator.opcodeIndex, operator.inputs, operator.outputs = len(model.operatorCodes), reads, writes
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(tfl.BuiltinOptions, type(options).__name__.removesuffix("T"))
        model.operatorCodes.append(code)
        graph.operators.append(operator)
    if edit:
        edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def tflite_add(shape=(2,), edit=None):
    """y = x + 10"""
    tensors = [("x", shape, "FLOAT32", None), ("ten", [1], "FLOAT32", floats(10)), ("y", shape, "FLOAT32", None)]
    return tflite(tensors, [("ADD", [0, 1], [2], tfl.AddOptionsT())], [0], [2], edit)


def tflite_signatures():
    """`aux`, in the first subgraph, gives negated = -x, and `serving_default` gives size = |x|."""

    def split(model):
        whole, model.subgraphs, model.signatureDefs = model.subgraphs[0], [], []
        for number, (key, output) in enumerate([("aux", "negated"), ("serving_default", "size")]):
            tensors = [tfl.TensorT(shape=[2], name=f"{key}_{side}:0") for side in ("x", "out")]
            model.subgraphs.append(tfl.SubGraphT(tensors, [0], [1], [whole.operators[number]]))
            inputs, outputs = [tfl.TensorMapT("x", 0)], [tfl.TensorMapT(output, 1)]
            model.signatureDefs.append(tfl.SignatureDefT(inputs, outputs, key, subgraphIndex=number))

    return tflite([], [("NEG", [0], [1], None), ("ABS", [0], [1], None)], [], [], split)
