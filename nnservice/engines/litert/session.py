"""The `litert` engine, for .tflite files. It calls the interpreter's extension object directly, to save 2 µs a run."""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot
from nnservice.engines.limits import BAD_INPUTS, check_size, translate
from nnservice.errors import Cancelled, InvalidArgument, InvalidModel, Unsupported
from nnservice.memory.sealed import MAIN, Files
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType, Shape

_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
# These keep state that resetting the variable tensors does not reach.
_RESOURCES = {"VAR_HANDLE", "ASSIGN_VARIABLE", "HASHTABLE"}
_REFUSED = "LiteRT refuses the model"


@contextmanager
def _muted() -> Iterator[None]:
    """LiteRT announces XNNPACK on standard error, once in a process, and its Python build has no log level to set."""
    with open(os.dup(2), "wb") as log, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(log.fileno(), 2)


class _Instance:
    """An interpreter. It runs one execution at a time."""

    def __init__(self, content: bytes, threads: int) -> None:
        self.interpreter = Interpreter(model_content=content, num_threads=threads)
        self.core = self.interpreter._interpreter
        self.shapes: list[Shape] | None = None  # of the inputs, for which its tensors are allocated


class LiteRtSession(Session):
    engine = "litert"

    def __init__(self, files: Files, options: Options) -> None:
        self.content, self.threads = bytes(files[MAIN].view()), options.threads
        try:
            first = _Instance(self.content, self.threads)  # verifies the flatbuffer, which we read next
            model = schema.Model.GetRootAs(self.content)
            if model.ExternalBufferGroupsLength() or model.ExternalBuffersLength():
                raise Unsupported("the .tflite file names other files for its weights: convert it with them inside")
            self.has_resources = not _RESOURCES.isdisjoint(_operator_names(model))
            self.has_variables = _check_tensors(model, first.interpreter, options.max_tensor_bytes)
            with _muted():
                first.core.AllocateTensors()
            inputs, outputs = first.interpreter.get_input_details(), first.interpreter.get_output_details()
            self.inputs, self.outputs = _describe("input", inputs), _describe("output", outputs)
        except Exception as error:
            lacking = any(words in str(error) for words in ("unresolved custom op", "Didn't find op", "Select Tensor"))
            raise translate(error, Unsupported if lacking else InvalidModel, _REFUSED) from None
        self.input_indices = [int(tensor["index"]) for tensor in inputs]
        self.output_indices = [int(tensor["index"]) for tensor in outputs]
        self.idle = [first]  # grows to the number of executions that overlap

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return _LiteRtRun(self, [array for array in inputs if array is not None], outputs)

    def with_threads(self, threads: int) -> Session | None:
        twin = copy.copy(self)
        twin.threads, twin.idle = threads, [_Instance(self.content, threads)]
        twin.idle[0].core.AllocateTensors()
        return twin

    def optimized(self) -> list[Node]:
        """The file's operations, then a DELEGATE for each part that XNNPACK took over."""
        instance = _Instance(self.content, 1)
        core = instance.core
        core.AllocateTensors()

        def names(indices: Sequence[int]) -> tuple[str, ...]:
            return tuple(core.TensorName(int(index), 0) or f"tensor{index}" for index in indices if index >= 0)

        return [
            Node(core.NodeName(index), names(core.NodeInputs(index)), names(core.NodeOutputs(index)))
            for index in range(core.NumNodes())
        ]


class _LiteRtRun(Run):
    """Copies in and out: an interpreter computes only in its own arena."""

    def __init__(self, session: LiteRtSession, inputs: Sequence[Array], slots: Sequence[Slot]) -> None:
        self._session, self._slots, self._cancelled = session, slots, False
        self._feeds = list(zip(session.input_indices, inputs, strict=True))
        self._shapes = [array.shape for array in inputs]
        self._strings = any(spec.type is ElementType.STRING for spec in (*session.inputs, *session.outputs))
        self._placed: list[Array] = []

    def __call__(self) -> Sequence[Array]:
        session = self._session
        if self._cancelled:
            raise Cancelled("the execution was cancelled")
        try:
            try:
                instance = session.idle.pop()
            except IndexError:
                instance = _Instance(session.content, session.threads)
            core = instance.core
            if instance.shapes != self._shapes:
                for index, array in self._feeds:
                    core.ResizeInputTensor(index, np.array(array.shape, np.int32), False)
                core.AllocateTensors()
                instance.shapes = self._shapes
            if session.has_variables:
                core.ResetVariableTensors()
            for index, array in self._feeds:
                core.SetTensor(index, _encoded(array) if self._strings else array)
            core.Invoke()
            results = self._collect(core)
        except Exception as error:  # the interpreter is dropped, since it may be half resized
            raise translate(error, InvalidArgument, BAD_INPUTS) from None
        if not session.has_resources:
            session.idle.append(instance)
        return results

    def cancel(self) -> None:
        self._cancelled = True

    def _collect(self, core: Any) -> Sequence[Array]:
        indices = self._session.output_indices
        if self._placed:
            for index, placed in zip(indices, self._placed):  # noqa: B905 - the keyword costs 0.2 µs
                try:
                    found = core.tensor(core, index)
                except ValueError:  # it is empty
                    break
                if found.shape != placed.shape:
                    break
                placed[...] = found
            else:
                return self._placed
            self._placed, self._slots = [], ()  # the shapes depend on the data
        results = [_read(core, index, spec) for index, spec in zip(indices, self._session.outputs, strict=True)]
        if self._strings:
            return [_decoded(result) for result in results]
        places = [slot(result.shape) for slot, result in zip(self._slots, results, strict=False)]
        if not places or any(place is None or not place.size for place in places):
            self._slots = ()
            return results
        self._placed = [place for place in places if place is not None]
        return self._collect(core)


def _read(core: Any, index: int, spec: TensorSpec) -> Array:
    """LiteRT refuses to read an empty tensor."""
    shape = core.TensorSize(index, 0)
    array: Array = core.GetTensor(index, 0) if shape.all() else np.empty(shape, spec.type.dtype)
    return array


def _encoded(array: Array) -> Array:
    if array.dtype != object:
        return array
    return np.array([item.encode(errors="surrogateescape") for item in array.flat], object).reshape(array.shape)


def _decoded(array: Array) -> Array:
    if array.dtype.kind not in "OS":
        return array
    return np.array([item.decode(errors="surrogateescape") for item in array.flat], object).reshape(array.shape)


def _describe(role: str, tensors: Sequence[dict[str, Any]]) -> tuple[TensorSpec, ...]:
    names = [tensor["name"] for tensor in tensors]
    named = all(names) and len(set(names)) == len(names)
    return tuple(
        TensorSpec(
            tensor["name"] if named else f"{role}{position}",
            ElementType.of(tensor["dtype"]),
            tuple("" if extent < 0 else int(extent) for extent in tensor["shape_signature"]),
            scale=float(tensor["quantization"][0]),
            zero_point=int(tensor["quantization"][1]),
        )
        for position, tensor in enumerate(tensors)
    )


def _check_tensors(model: Any, interpreter: Any, limit: int) -> bool:
    """Refuse a tensor over the limit before it is allocated, and say whether any is a variable."""
    variables = False
    for number in range(model.SubgraphsLength()):
        for tensor in interpreter.get_tensor_details(number):
            shape = tensor["shape"].tolist()
            check_size(tensor["name"], shape, math.prod(shape) * np.dtype(tensor["dtype"]).itemsize, limit)
        graph = model.Subgraphs(number)
        variables |= any(graph.Tensors(index).IsVariable() for index in range(graph.TensorsLength()))
    return variables


def _operator_names(model: Any) -> list[str]:
    codes = [model.OperatorCodes(index) for index in range(model.OperatorCodesLength())]
    return [
        (code.CustomCode() or b"").decode(errors="replace")
        or _OPERATOR_NAMES.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "unknown")
        for code in codes
    ]


def operations(files: Files) -> list[str]:
    """Those of the main graph, of a file that the interpreter has verified."""
    model = schema.Model.GetRootAs(files[MAIN].view())
    names, graph = _operator_names(model), model.Subgraphs(0)
    return [names[graph.Operators(index).OpcodeIndex()] for index in range(graph.OperatorsLength())]


def check(options: Options) -> None:
    if options.device.lower() not in ("", "cpu"):
        raise Unsupported(f"the litert engine has no device {options.device!r}; it has: cpu")


def open_native(files: Files, options: Options) -> Session:
    return LiteRtSession(files, options)
