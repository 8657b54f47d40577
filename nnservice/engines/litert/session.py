"""The `litert` engine, for .tflite files."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot
from nnservice.engines.limits import check_size, translate
from nnservice.engines.litert import metadata, tflite, workarounds
from nnservice.engines.litert.run import LACKS_KERNEL, Instance, LiteRtRun, Program
from nnservice.errors import InvalidModel, Unsupported
from nnservice.memory.sealed import MAIN, Files
from nnservice.model.signature import TensorSpec, with_names
from nnservice.numerics.elements import Array, ElementType, Shape

_RESOURCES = {"VAR_HANDLE", "ASSIGN_VARIABLE", "HASHTABLE"}
_TRIAL_EXTENT = 64  # for free axes whose placeholder, which is 1, is too small


class LiteRtSession(Session):
    engine = "litert"

    def __init__(self, files: Files, options: Options) -> None:
        try:
            self._load(bytes(files[MAIN].view()), options)
        except Exception as error:
            kind = Unsupported if LACKS_KERNEL.search(str(error)) else InvalidModel
            raise translate(error, kind, "LiteRT refuses the model") from None

    def _load(self, source: bytes, options: Options) -> None:
        first = Instance(source, options.threads)  # verifies the flatbuffer, which we read next
        model = schema.Model.GetRootAs(source)
        if model.ExternalBufferGroupsLength() or model.ExternalBuffersLength():
            raise Unsupported("the .tflite file names other files for its weights: convert it with them inside")
        _check_sizes(first.interpreter, options.max_tensor_bytes)
        signature = tflite.choose(model, options.signature)
        content, graph = tflite.running(source, signature), model.Subgraphs(signature.subgraph)
        if content is not source:
            first = Instance(content, options.threads)
        inputs = first.interpreter.get_input_details()
        self.inputs = _describe("input", inputs, signature.inputs, graph)
        self._trial = _allocate(first, [tuple(tensor["shape"]) for tensor in inputs], self.inputs)
        outputs = first.interpreter.get_output_details()
        self.outputs = _describe("output", outputs, signature.outputs, graph)
        self.metadata = metadata.read(model, source, signature.subgraph, [spec.name for spec in self.outputs])
        self.program = Program(
            content,
            options.threads,
            {int(tensor["index"]): spec for tensor, spec in zip(inputs, self.inputs, strict=True)},
            [(int(tensor["index"]), spec) for tensor, spec in zip(outputs, self.outputs, strict=True)],
            _variables(first.interpreter, graph),
            has_resources=not _RESOURCES.isdisjoint(tflite.operator_names(model)) or _has_inner_variables(content),
            idle=[first] if first.shapes is not None else [],
        )
        if len(self.program.inputs) != len(inputs):
            raise InvalidModel("the model lists one tensor twice among its inputs")
        if self.program.has_resources:
            self.hidden_state = "LiteRT does not let us read resource variables, hash tables or a subgraph's variables"
        elif self.program.variables and any(spec.fixed_shape is None for spec in self.inputs):
            self.hidden_state = "the model has variables and free axes, and LiteRT does not resize variables"
        else:
            self.variables = tuple(self.program.variables.values())

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return LiteRtRun(self.program, inputs, outputs)

    def with_threads(self, threads: int) -> Session | None:
        twin = copy.copy(self)
        twin.program = replace(self.program, threads=threads, idle=[])
        if self._trial is not None:  # now, so that no execution waits for the weights to be packed
            twin.program.idle.append(twin.program.take(self._trial))
        return twin

    def optimized(self) -> list[Node]:
        """The file's operations, then a DELEGATE for each part that XNNPACK took over."""
        program = replace(self.program, idle=[])
        core = (Instance(program.content, 1) if self._trial is None else program.take(self._trial)).core

        def names(indices: Sequence[int]) -> tuple[str, ...]:
            return tuple(core.TensorName(int(index), 0) or f"tensor{index}" for index in indices if index >= 0)

        return [
            Node(core.NodeName(index), names(core.NodeInputs(index)), names(core.NodeOutputs(index)))
            for index in range(core.NumNodes())
        ]


def _allocate(instance: Instance, placeholders: list[Shape], specs: Sequence[TensorSpec]) -> list[Shape] | None:
    """Shapes for which the model could be allocated. With free axes, finding none does not make the model invalid."""
    larger = [
        tuple(_TRIAL_EXTENT if axis and extent == "" else small[axis] for axis, extent in enumerate(spec.shape or ()))
        for spec, small in zip(specs, placeholders, strict=True)
    ]
    for shapes in placeholders, larger:
        try:
            with workarounds.muted():
                instance.allocate(shapes)
            return shapes
        except RuntimeError as error:
            if LACKS_KERNEL.search(str(error)) or all(spec.fixed_shape is not None for spec in specs):
                raise
    return None


def _describe(
    role: str, tensors: Sequence[dict[str, Any]], given: dict[int, list[str]], graph: Any
) -> tuple[TensorSpec, ...]:
    """Each is called what the signature calls it, and still answers to its tensor's name."""
    # Older files never say that a tensor has a rank, and mean a scalar by an empty shape.
    tells_ranks = any(tensor.HasRank() for tensor in tflite.each(graph, "Tensors"))
    specs = []
    for tensor in tensors:
        shape = tuple("" if extent < 0 else int(extent) for extent in tensor["shape_signature"])
        ranked = shape or not tells_ranks or graph.Tensors(tensor["index"]).HasRank()
        scale, zero_point = tensor["quantization"]
        element = ElementType.of(tensor["dtype"])
        specs.append(TensorSpec("", element, shape if ranked else None, False, float(scale), int(zero_point)))
    own = [tensor["name"] for tensor in tensors]
    if not all(own) or len(set(own)) != len(own):
        own = [f"{role}{position}" for position in range(len(own))]
    return with_names(specs, [[*given.get(t["index"], ()), name] for t, name in zip(tensors, own, strict=True)], role)


def _variables(interpreter: Any, graph: Any) -> dict[int, TensorSpec]:
    indices = {index for index, tensor in enumerate(tflite.each(graph, "Tensors")) if tensor.IsVariable()}
    tensors = [tensor for tensor in interpreter.get_tensor_details() if tensor["index"] in indices] if indices else []
    specs = _describe("variable", tensors, {}, graph)
    return {tensor["index"]: replace(spec, optional=True) for tensor, spec in zip(tensors, specs, strict=True)}


def _check_sizes(interpreter: Any, limit: int) -> None:
    """Refuse a tensor over the limit before it is allocated."""
    for number in range(interpreter.num_subgraphs()):
        for tensor in interpreter.get_tensor_details(number):
            shape = tensor["shape"].tolist()
            check_size(tensor["name"], shape, math.prod(shape) * np.dtype(tensor["dtype"]).itemsize, limit)


def _has_inner_variables(content: bytes) -> bool:
    """LiteRT resets only the first subgraph's, and not those of one that it calls."""
    _, *others = tflite.each(schema.Model.GetRootAs(content), "Subgraphs")
    return any(t.IsVariable() for graph in others if graph.OperatorsLength() for t in tflite.each(graph, "Tensors"))


def signatures(files: Files, options: Options) -> tuple[list[str], str]:
    """Their names, and that of the one which runs. Like `operations`, for a file that LiteRT has verified."""
    model = schema.Model.GetRootAs(files[MAIN].view())
    return [signature.name for signature in tflite.signatures(model)], tflite.choose(model, options.signature).name


def operations(files: Files, options: Options) -> list[str]:
    model = schema.Model.GetRootAs(files[MAIN].view())
    return tflite.operations(model, tflite.choose(model, options.signature).subgraph)


def check(options: Options) -> None:
    if options.device.lower() not in ("", "cpu"):
        raise Unsupported(f"the litert engine has no device {options.device!r}; it has: cpu")


def open_native(files: Files, options: Options) -> Session:
    return LiteRtSession(files, options)
