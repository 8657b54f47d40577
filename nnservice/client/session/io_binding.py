"""ONNX Runtime's `IOBinding`, on the CPU. Each run copies between the caller's memory and the worker's."""

import ctypes
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnservice.errors import InvalidArgument, Unsupported
from nnservice.numerics.elements import Array, ElementType, view


class IOBinding:
    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        """Where each is to go: an array, an OrtValue, or None."""
        self._results: list[Array] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self.inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self.outputs[name] = None
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output {name!r} is bound to memory, so it needs an element type and a shape")
        else:
            self.outputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.outputs[name] = ortvalue

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for on the CPU."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        return list(map(as_ort_value, self._last_results()))

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.copy() for result in self._last_results()]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self._results = None

    def deliver(self, results: Sequence[Array]) -> None:
        for (name, place), result in zip(self.outputs.items(), results, strict=True):
            if place is not None:
                array = (
                    place
                    if isinstance(place, np.ndarray)
                    else _array_at(place.data_ptr(), place.element_type(), place.shape())
                )
                if (array.dtype, array.shape) != (result.dtype, result.shape):
                    bound, found = (f"{each.dtype}{list(each.shape)}" for each in (array, result))
                    raise InvalidArgument(f"output {name!r} is {found}, but was bound as {bound}")
                array[...] = result
        self._results = list(results)

    def _last_results(self) -> list[Array]:
        if self._results is None:
            raise InvalidArgument("the binding has no outputs until `run_with_iobinding` has run it")
        return self._results


def as_ort_value(array: Array) -> Any:
    return importlib.import_module("onnxruntime").OrtValue.ortvalue_from_numpy(array)


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise Unsupported(f"tensors can be bound on the device 'cpu' only, not on {device_type!r}")


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    element = ElementType(element_type) if isinstance(element_type, int) else ElementType.of(element_type)
    if element is ElementType.STRING or min(shape, default=0) < 0 or (not address and element.nbytes(shape)):
        raise InvalidArgument(f"{element}{list(shape)} cannot be bound at address {address}")
    return view(memoryview((ctypes.c_ubyte * element.nbytes(shape)).from_address(address)), element, shape)
