"""Bit-exact conversion of whole arrays between float32 and float16.

The modes are in `numerics.fp16`. This module gives them their rounding step, which ONNX Runtime does with the
processor's vector instructions, some twenty times faster than NumPy. The two agree on every number.
"""

import functools
import importlib.util
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from nnservice.numerics import fp16
from nnservice.numerics.elements import Array, ElementType

__all__ = ["narrow", "widen"]

# Below this many elements NumPy has finished before ONNX Runtime has bound the arrays.
ACCELERATED_FROM = 1 << 13
_TYPES = {2: ElementType.FLOAT16, 4: ElementType.FLOAT32}


def narrow(
    x: ArrayLike, mode: str = "ieee", out: Array | None = None, scale: float | None = None, bias: float | None = None
) -> Array:
    """Round to float16.

    `mode` is "ieee" (nearest-even, NumPy's bits), or nn-hal's "float2half" or "f32tof16". Given `scale` or `bias`,
    "f32tof16" narrows `x * scale + bias`. `out` is a float16 array, or a uint16 array for the bit patterns.
    """
    return fp16.narrow(_cast, x, mode, out, scale, bias)


def widen(
    half: ArrayLike, mode: str = "ieee", out: Array | None = None, scale: float | None = None, bias: float | None = None
) -> Array:
    """Convert float16 values, or their bit patterns as 16-bit integers, to float32.

    `mode` is "ieee" (exact) or nn-hal's "f16tof32". Given `scale` or `bias`, "f16tof32" returns `x * scale + bias`.
    """
    return fp16.widen(_cast, half, mode, out, scale, bias)


def _cast(source: Array, target: Array) -> None:
    """Both arrays are flat, contiguous, aligned, in this machine's byte order, and apart."""
    accelerated = _accelerated(source.itemsize, target.itemsize) if source.size >= ACCELERATED_FROM else None
    if accelerated:
        accelerated(source, target)
    else:
        np.copyto(target, source, "same_kind")


@functools.cache
def _accelerated(source_size: int, target_size: int) -> Callable[[Array, Array], None] | None:
    """None where ONNX Runtime has no build, as on big-endian machines."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    import onnxruntime
    from onnx import helper
    from onnxruntime.capi import _pybind_state as ort

    source, target = int(_TYPES[source_size]), int(_TYPES[target_size])
    graph = helper.make_graph(
        [helper.make_node("Cast", ["x"], ["y"], to=target)],
        "cast",
        [helper.make_tensor_value_info("x", source, ["n"])],
        [helper.make_tensor_value_info("y", target, ["n"])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # no thread pool: it would compete with the engine's, and not survive a fork
    options.enable_cpu_mem_arena = False
    # The extension's own session: the Python classes over it take as long as a hundred thousand elements.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])._sess
    cpu = ort.OrtDevice(ort.OrtDevice.cpu(), ort.OrtDevice.default_memory(), 0)

    def run(x: Array, y: Array) -> None:
        binding = ort.SessionIOBinding(session)
        binding.bind_input("x", cpu, source, x.shape, x.ctypes.data)
        binding.bind_output("y", cpu, target, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding, None)

    return run
