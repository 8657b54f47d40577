"""From a model's files to a session."""

import gc
import importlib
from contextlib import closing
from dataclasses import replace
from types import ModuleType

import numpy as np
import onnx

from nnservice.engines import nnapi
from nnservice.engines.auto import open_fastest
from nnservice.engines.catalogue import AUTO, ENGINES, Format, choose, installed
from nnservice.engines.compiled import Compiled
from nnservice.engines.interface import Options, Session, Support
from nnservice.engines.limits import return_free_memory
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.onnx.support import blame
from nnservice.errors import Unsupported
from nnservice.memory.sealed import MAIN, Files, SealedFile
from nnservice.model import Builder, Model, Op

_LARGE = 1 << 20  # bytes of model, from which loading leaves garbage worth returning


def open_model(files: Files, options: Options) -> Session:
    """The files must stay open for as long as the session is used."""
    if options.engine == AUTO:
        session = open_fastest(files, options, lambda chosen: _open(files, chosen))
        gc.collect()  # the losers
    else:
        session = _open(files, options)
    if sum(file.size for file in files.values()) >= _LARGE:
        return_free_memory()
    return session


def _open(files: Files, options: Options) -> Session:
    kind = Format.of(files)
    engine = choose(kind, options)
    if kind is Format.NNAPI:
        return nnapi.open_nnapi(Model.from_files(files), options, open_onnx)
    if kind is Format.ONNX:
        model = OnnxModel.read(files, options.max_tensor_bytes)
        session = _open_onnx(model, options)
        session.reason = "; ".join(filter(None, [session.reason, model.note]))
        session.metadata = model.metadata
    else:
        session = native = _reader(kind).open_native(files, options)
        if kind is Format.TFLITE and engine.name != native.engine:
            session = engine.load().open_tflite(native.program.content, options, native)
    return session


def _reader(kind: Format) -> ModuleType:
    """The engine whose own format this is."""
    return choose(kind, Options()).load()


def open_onnx(proto: onnx.ModelProto, options: Options) -> Session:
    """For a graph that we made ourselves, and so need not check."""
    return _open_onnx(OnnxModel(proto), options)


def _open_onnx(model: OnnxModel, options: Options) -> Session:
    engine = choose(Format.ONNX, options)
    module = (
        importlib.import_module("nnservice.engines.onnxruntime.fallback")
        if engine.module == "onnxruntime"
        else engine.load()
    )
    session: Session = module.open_onnx(model, options)
    return session


def open_compiled(files: Files, options: Options) -> Session:
    """Load what `Session.export` gave. The files say which engine; the options must otherwise be the same."""
    compiled = Compiled(files)
    options = replace(options, engine=compiled.engine, precision=compiled.precision)
    if compiled.source:
        session = open_model(compiled.source, options)
    else:
        session = choose(ENGINES[compiled.engine].formats[0], options).load().open_compiled(compiled, options)
    session.reason, session.warnings, session.metadata = compiled.reason, compiled.warnings, compiled.metadata
    return session


def supported_operations(files: Files, options: Options) -> list[Support]:
    """One answer for each operation of the main graph. All are yes only if `open_model` would succeed."""
    options = replace(options, engine="") if options.engine == AUTO else options
    kind = Format.of(files)
    choose(kind, options)
    if kind is Format.NNAPI:
        return nnapi.supported_nnapi(Model.from_files(files), options)
    model = OnnxModel.read(files, options.max_tensor_bytes) if kind is Format.ONNX else None
    try:
        _open_onnx(model, options) if model else _open(files, options)
        refusal = ""
    except Unsupported as error:
        refusal = str(error)
    if model and refusal:
        answers = blame(model.proto, refusal, lambda proto: open_onnx(proto, options))
    else:
        names = [node.op_type for node in model.proto.graph.node] if model else _reader(kind).operations(files, options)
        blamed = {name for name in names if name in refusal} or set(names if refusal else ())
        answers = [Support(name, name not in blamed, refusal if name in blamed else "") for name in names]
    if refusal and not answers:
        raise Unsupported(refusal)
    return answers


def warm_up() -> None:
    """Do once, before workers are forked, what each would otherwise do on its first model. Starts no thread."""
    installed()
    builder = Builder()
    model = builder.build(y=builder.op(Op.RELU, builder.input("x", (1,))))
    session = nnapi.open_nnapi(model, Options(), _open_as_file)
    session.bind([np.zeros(1, np.float32)], [lambda shape: np.zeros(shape, np.float32)])()


def _open_as_file(proto: onnx.ModelProto, options: Options) -> Session:
    """So that warming up covers the checks that a client's ONNX file gets."""
    with closing(SealedFile.of([proto.SerializeToString()])) as file:
        return open_model({MAIN: file}, options)
