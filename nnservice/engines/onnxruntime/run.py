"""One execution on ONNX Runtime: in place where the output shapes can be foreseen, else in its own arrays."""

import ctypes
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import _pybind_state as ort

from nnservice.engines.interface import Run, Slot
from nnservice.engines.limits import check_text, run_failure, translate
from nnservice.engines.onnx.model import PACKED_BITS
from nnservice.engines.onnxruntime.workarounds.integers import REFUSAL
from nnservice.engines.shapes import ShapeOracle
from nnservice.errors import Cancelled, Error, Unsupported
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType, Shape, view

_CPU = ort.OrtDevice(ort.OrtDevice.cpu(), ort.OrtDevice.default_memory(), 0)

# Its messages begin with a status, and name a source line and the C++ function around it.
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from /proc/\S+ failed:")
_SOURCE_LINE = re.compile(
    r"/\S+/\w+\.(?:cc|h|cpp):\d+ [^(\n]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^]]*\])? ?"
    r"|(?:/\S+/)?\w+\.(?:cc|h|cpp):\d+ \w+(?:\(\))? ?"
)
# What it says when an output's true shape is not that of the array bound to it.
_NOT_AS_BOUND = re.compile(r"shape verification failed|Shape mismatch attempting to re-use buffer|pre-?allocated", re.I)


def _plain(error: Exception) -> str:
    return _SOURCE_LINE.sub("", _STATUS.sub("", str(error)[:4000]))


def explain(error: Exception, default: type[Error], context: str) -> Error:
    return translate(error, Unsupported if isinstance(error, ort.NotImplemented) else default, context, _plain(error))


class OrtRun(Run):
    def __init__(
        self,
        session: Any,
        weights: object,
        oracle: ShapeOracle,
        steered: bool,
        inputs: Sequence[Array | None],
        slots: Sequence[Slot],
    ) -> None:
        self._session, self._oracle, self._steered, self._inputs, self._slots = session, oracle, steered, inputs, slots
        self._weights = weights  # the session reads this mapping, but does not keep it alive
        self._given = [(spec, array) for spec, array in zip(oracle.inputs, inputs, strict=True) if array is not None]
        self._options = ort.RunOptions()
        self._execute = session.run_with_iobinding
        self._binding: Any = None
        self._results: list[Any] = []  # None for an output that has no place
        self._unplaced: list[int] = []
        self._bindable = True

    def __call__(self) -> Sequence[Array]:
        misled = False
        if self._binding is not None or (self._bindable and self._bind()):
            try:
                self._execute(self._binding, self._options)
                return self._with_unplaced() if self._unplaced else self._results
            except Exception as error:
                self._binding = None
                if not _NOT_AS_BOUND.search(str(error)):
                    raise self._failure(error) from None
                misled = True
        # After a wrong guess this is a second execution. The oracle learns from it, and does not guess that way again.
        try:
            results = self._allocating()
        except Exception as error:
            if misled:
                self._oracle.give_up()
            raise self._failure(error) from None
        self._oracle.learn(self._inputs, results)
        return results

    def cancel(self) -> None:
        self._options.terminate = True

    def _bind(self) -> bool:
        shapes = self._oracle.foresee(self._inputs)
        if shapes is None:
            return False
        results = [slot(shape) if 0 not in shape else None for slot, shape in zip(self._slots, shapes, strict=True)]
        self._unplaced = [index for index, array in enumerate(results) if array is None]
        if len(self._unplaced) == len(results):
            self._bindable = False
            return False
        binding = ort.SessionIOBinding(self._session)
        for spec, array in self._given:
            binding.bind_input(spec.name, _CPU, int(spec.type), array.shape, array.ctypes.data)
        for spec, result in zip(self._oracle.outputs, results, strict=True):
            if result is None:
                binding.bind_output(spec.name, _CPU)
            else:
                binding.bind_output(spec.name, _CPU, int(spec.type), result.shape, result.ctypes.data)
        self._binding, self._results = binding, results
        return True

    def _with_unplaced(self) -> Sequence[Array]:
        """Hand over what ONNX Runtime allocated, and have it allocate afresh: a run keeps no memory of its own."""
        results, values = self._results.copy(), self._binding.get_outputs()
        for index in self._unplaced:
            results[index] = _unwrap(self._oracle.outputs[index], values[index])
        for index in self._unplaced:
            self._binding.bind_output(self._oracle.outputs[index].name, _CPU)
        return results

    def _allocating(self) -> Sequence[Array]:
        outputs = self._oracle.outputs
        names = [spec.name for spec in outputs]
        if all(map(in_numpy, outputs)):
            feeds = {
                spec.name: array if in_numpy(spec) else onnxruntime.OrtValue(_wrap(spec, array))
                for spec, array in self._given
            }
            results: list[Array] = self._session.run(names, feeds, self._options)
            return results
        feeds = {spec.name: _wrap(spec, array) for spec, array in self._given}
        values = self._session.run_with_ort_values(feeds, names, self._options)
        return [_unwrap(spec, values[index]) for index, spec in enumerate(outputs)]

    def _failure(self, error: Exception) -> Error:
        if self._options.terminate:
            return Cancelled("the execution was cancelled")
        check_text(self._oracle.inputs, self._inputs)
        if refusal := REFUSAL.search(str(error)):
            return Unsupported(f"ONNX Runtime would round {refusal[1]}; engine='reference' computes it exactly")
        if isinstance(error, ort.NotImplemented):
            return explain(error, Unsupported, "ONNX Runtime cannot run the model")
        return run_failure(error, "ONNX Runtime", self._steered, _plain(error))


def in_numpy(spec: TensorSpec) -> bool:
    """Whether NumPy itself has the type. ONNX Runtime's Python interface converts no other."""
    return spec.type < ElementType.BFLOAT16


def addressable(spec: TensorSpec) -> bool:
    """Whether ONNX Runtime lays the type out as we do."""
    return spec.type is not ElementType.STRING and spec.type not in PACKED_BITS


def _wrap(spec: TensorSpec, array: Array) -> Any:
    value = ort.OrtValue.ortvalue_from_shape_and_onnx_type(array.shape, int(spec.type), _CPU)
    if bits := PACKED_BITS.get(spec.type):
        spread = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
        array = np.packbits(spread, bitorder="little")
    if array.size:
        ctypes.memmove(value.data_ptr(), array.ctypes.data, array.nbytes)
    return value


def _unwrap(spec: TensorSpec, value: Any) -> Array:
    if in_numpy(spec):
        return np.array(value.numpy())
    shape: Shape = tuple(value.shape())
    result = np.empty(shape, spec.type.dtype)
    if bits := PACKED_BITS.get(spec.type) if result.size else None:
        packed = np.frombuffer(ctypes.string_at(value.data_ptr(), (result.size * bits + 7) // 8), np.uint8)
        spread = np.unpackbits(packed, count=result.size * bits, bitorder="little").reshape(-1, bits)
        return view(np.packbits(spread, axis=1, bitorder="little").data, spec.type, shape)
    if result.size:
        ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
    return result
