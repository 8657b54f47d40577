"""From a model's files to a session."""

import importlib
import importlib.metadata

import numpy as np
import onnx

from nnservice.engines.interface import Options, Session, Support
from nnservice.engines.onnx_model import OnnxModel
from nnservice.errors import Unsupported
from nnservice.memory.sealed import MAIN, Files


def installed() -> dict[str, str]:
    return {"onnxruntime": importlib.metadata.version("onnxruntime"), "reference": onnx.__version__}


def _nnapi(files: Files):  # type: ignore[no-untyped-def]
    package = importlib.import_module("nnservice.model")
    if hasattr(package, "is_nnapi") and package.is_nnapi(bytes(files[MAIN].view()[:64])):
        return package.Model.from_files(files)
    return None


def open_model(files: Files, options: Options) -> Session:
    from nnservice.engines.ort import OrtSession

    if (model := _nnapi(files)) is not None:
        session: Session = importlib.import_module("nnservice.engines.nnapi").open_nnapi(model, options, open_onnx)
        return session
    return OrtSession(OnnxModel.read(files, options.max_tensor_bytes), options)


def open_onnx(proto: onnx.ModelProto, options: Options) -> Session:
    from nnservice.engines.ort import OrtSession

    return OrtSession(OnnxModel(proto), options)


def supported_operations(files: Files, options: Options) -> list[Support]:
    if (model := _nnapi(files)) is not None:
        return list(importlib.import_module("nnservice.engines.nnapi").supported_nnapi(model, options))
    open_model(files, options)
    return [Support(node.op_type, True) for node in OnnxModel.read(files, options.max_tensor_bytes).proto.graph.node]


def open_compiled(files: Files, options: Options) -> Session:
    raise Unsupported("no engine exports yet")


def warm_up() -> None:
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    open_onnx(onnx.parser.parse_model(text), Options()).run([np.zeros(1, np.float32)])
