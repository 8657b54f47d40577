"""OpenVINO itself: loading it without telemetry, its types, its settings and its exceptions."""

import functools
import os
import re
import sys
from typing import Any

import numpy as np

from nnservice.engines.interface import Options
from nnservice.engines.limits import translate
from nnservice.errors import Error
from nnservice.memory.sealed import SealedFile
from nnservice.numerics.elements import Array, ElementType

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing OpenVINO calls home if this loads

import openvino  # noqa: E402
import openvino.opset15  # noqa: E402

ov: Any = openvino
ops: Any = openvino.opset15

_T = ElementType
TYPES = {
    "f32": _T.FLOAT32, "f16": _T.FLOAT16, "bf16": _T.BFLOAT16, "boolean": _T.BOOL, "string": _T.STRING,
    "i8": _T.INT8, "i16": _T.INT16, "i32": _T.INT32, "i64": _T.INT64,
    "u8": _T.UINT8, "u16": _T.UINT16, "u32": _T.UINT32, "u64": _T.UINT64,
    "f8e4m3": _T.FLOAT8_E4M3FN, "f8e5m2": _T.FLOAT8_E5M2,
}  # fmt: skip
TYPE_NAMES = {element: name for name, element in TYPES.items()}
_SOURCE_LINE = re.compile(r"(?:Exception from|failed at) src/\S+:\d+:?")
_MAX_STREAMS = 4
_KERNELS_KEPT = 64  # of each kind. The default of 5,000 costs a small model 0.5 MB for every new input shape


@functools.cache
def core() -> Any:
    return ov.Core()


def message(error: Exception) -> str:
    return _SOURCE_LINE.sub("", str(error))


def explain(error: Exception, default: type[Error], context: str) -> Error:
    return translate(error, default, context, message(error))


def device(options: Options) -> str:
    return options.device.upper() or "CPU"


def config(options: Options, serial: bool) -> dict[str, Any]:
    """Left alone, OpenVINO computes in bfloat16 or float16 where it can, and quantises activations."""
    precision = options.precision or "f32"
    if device(options) != "CPU":
        return {"INFERENCE_PRECISION_HINT": precision}
    # A stream runs one execution at a time, and all share the weights. Having several adds 14 µs to each execution.
    streams = 1 if serial else max(1, min(_MAX_STREAMS, len(os.sched_getaffinity(0)) // options.threads))
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        # With one stream of one thread, OpenVINO swallows every failure and leaves the outputs unwritten. With no
        # stream it runs on the calling thread just the same, and reports them.
        "NUM_STREAMS": str(streams if streams * options.threads > 1 else 0),
        "INFERENCE_NUM_THREADS": streams * options.threads,
        "CPU_RUNTIME_CACHE_CAPACITY": str(_KERNELS_KEPT),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # the cores are shared
    }


def writable_view(file: SealedFile) -> Array:
    """A private mapping: OpenVINO wants memory that it could write, and shares the pages since it does not."""
    return np.memmap(file.path, np.uint8, "c")
