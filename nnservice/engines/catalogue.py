"""Which engines there are, what each reads, and which one a request means."""

import enum
import functools
import importlib
import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass
from types import ModuleType

from nnservice import lfs
from nnservice.engines.interface import Options
from nnservice.errors import InvalidArgument, InvalidModel, Unsupported
from nnservice.memory.sealed import MAIN, WEIGHTS, Files
from nnservice.model import is_nnapi

AUTO = "auto"


class Format(enum.Enum):
    ONNX = "ONNX"
    NNAPI = "NNAPI"
    TFLITE = ".tflite"
    IR = "OpenVINO IR"
    ORT = ".ort"

    @staticmethod
    def of(files: Files) -> "Format":
        heads = {name: os.pread(file.fd, 64, 0) for name, file in files.items()}
        for name, head in heads.items():
            if lfs.is_pointer(head):
                role = {MAIN: "file", WEIGHTS: "file of weights"}.get(name, f"file {name!r}")
                raise InvalidModel(f"the model's {role} {lfs.POINTER}")
        head = heads[MAIN]
        if is_nnapi(head):
            return Format.NNAPI
        if head[4:8] == b"TFL3":
            return Format.TFLITE
        if head[4:8] == b"ORTM":
            return Format.ORT
        # No protobuf starts like XML, and ONNX has no mark of its own.
        return Format.IR if head.removeprefix(b"\xef\xbb\xbf").startswith(b"<") else Format.ONNX


@dataclass(frozen=True)
class Engine:
    """Its module has `check(options)`, and the `open_*` functions that its formats require."""

    name: str
    module: str
    package: str
    distribution: str
    formats: tuple[Format, ...]
    install: str
    precisions: tuple[str, ...] = ("",)

    def load(self) -> ModuleType:
        return importlib.import_module(f"nnservice.engines.{self.module}.session")


_GRAPHS = (Format.ONNX, Format.NNAPI)
_BUT_ORT = (*_GRAPHS, Format.TFLITE, Format.IR)
# The first that reads a format is its default.
ENGINES = {
    engine.name: engine
    for engine in (
        Engine("onnxruntime", "onnxruntime", "onnxruntime", "onnxruntime", (*_GRAPHS, Format.ORT), "onnxruntime"),
        Engine("reference", "reference", "onnx", "onnx", _GRAPHS, "onnx"),
        Engine("litert", "litert", "ai_edge_litert", "ai-edge-litert", (Format.TFLITE,), "'.[litert]'"),
        Engine("openvino", "openvino", "openvino", "openvino", _BUT_ORT, "'.[openvino]'", ("", "bf16")),
    )
}
PRECISIONS = {precision for engine in ENGINES.values() for precision in engine.precisions}


@functools.cache
def _present(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def installed() -> dict[str, str]:
    """The version of each engine that is installed. It imports none."""
    return {name: _version(engine) for name, engine in ENGINES.items() if _present(engine.package)}


@functools.cache
def _version(engine: Engine) -> str:
    try:
        return importlib.metadata.version(engine.distribution)
    except importlib.metadata.PackageNotFoundError:  # installed under another name, as onnxruntime-gpu is
        found = importlib.metadata.packages_distributions().get(engine.package)
        return importlib.metadata.version(found[0]) if found else "unknown"


def candidates(kind: Format, options: Options) -> list[Engine]:
    """The installed engines that can serve the request, the default first. Never empty."""
    if options.engine not in ("", AUTO, *ENGINES):
        raise InvalidArgument(f"there is no engine {options.engine!r}; choose from {', '.join([*ENGINES, AUTO])}")
    if options.precision not in PRECISIONS:
        raise InvalidArgument(f"there is no precision {options.precision!r}; give 'bf16', or none for the model's own")
    if options.signature and kind is not Format.TFLITE:
        raise InvalidArgument(f"only .tflite models have signatures, and this one is {kind.value}")
    readers = [engine for engine in ENGINES.values() if kind in engine.formats]
    asked = [engine for engine in readers if options.engine in ("", AUTO, engine.name)]
    if not asked:
        names = " or ".join(engine.name for engine in readers)
        raise Unsupported(f"the {options.engine} engine does not read {kind.value} models; use {names}")
    able = [engine for engine in asked if options.precision in engine.precisions]
    if not able:
        raise Unsupported(f"the {asked[0].name} engine has no precision {options.precision!r}; openvino has")
    present = [engine for engine in able if _present(engine.package)]
    # LiteRT checks a .tflite file for whichever engine runs it.
    needed = [ENGINES["litert"]] if kind is Format.TFLITE else []
    for engine in (*needed, (present or able)[0]):
        if not _present(engine.package):
            raise Unsupported(
                f"the {engine.name} engine is not installed where the daemon runs: "
                f"run `pip install {engine.install}` in the nnservice checkout"
            )
    return present


def choose(kind: Format, options: Options) -> Engine:
    """The engine that the request means, once its device and precision are known to be there."""
    engine = candidates(kind, options)[0]
    engine.load().check(options)
    return engine
