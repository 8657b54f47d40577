"""The one rounding step: a plain cast between FP32 and FP16, to nearest and ties to even.

ONNX Runtime does it with the processor's vector instructions, some twenty times faster than NumPy. The two agree on
every number. What a NaN becomes depends on the processor and on its place in the array, so callers rewrite those.
"""

import functools
import importlib.util
from typing import Any

import numpy as np

from nnservice.numerics.elements import Array, ElementType

# Below this many elements NumPy has finished before ONNX Runtime has bound the arrays.
ACCELERATED_FROM = 1 << 13
_TYPES = {2: ElementType.FLOAT16, 4: ElementType.FLOAT32}


def cast(source: Array, target: Array) -> None:
    """Both arrays are flat, contiguous, aligned, in this machine's byte order, and apart."""
    types = _TYPES[source.itemsize], _TYPES[target.itemsize]
    session = _session(*types) if source.size >= ACCELERATED_FROM else None
    if session is None:
        np.copyto(target, source, "same_kind")
        return
    binding = session.io_binding()
    binding.bind_cpu_input("x", source)
    binding.bind_output("y", "cpu", 0, target.dtype, target.shape, target.ctypes.data)
    session.run_with_iobinding(binding)


@functools.cache
def _session(source: ElementType, target: ElementType) -> Any:
    """None where ONNX Runtime has no build, as on big-endian machines."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    import onnxruntime
    from onnx import helper

    graph = helper.make_graph(
        [helper.make_node("Cast", ["x"], ["y"], to=int(target))],
        "cast",
        [helper.make_tensor_value_info("x", int(source), ["n"])],
        [helper.make_tensor_value_info("y", int(target), ["n"])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # no thread pool: it would compete with the engine's, and not survive a fork
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
