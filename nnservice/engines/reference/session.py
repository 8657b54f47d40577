"""The `reference` engine: `onnx.reference`. It is slow, but needs only NumPy."""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot
from nnservice.engines.limits import run_failure, translate
from nnservice.engines.onnx.checks import validate
from nnservice.engines.onnx.editing import inlined
from nnservice.engines.onnx.model import PACKED_BITS, OnnxModel
from nnservice.engines.onnx.opsets import upgraded
from nnservice.engines.onnx.scope import depends_on_caller
from nnservice.engines.reference.operators import corrected
from nnservice.engines.trace import trace_event
from nnservice.errors import Cancelled, InvalidModel, Unsupported
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType, decode

_NODE_LEVEL = 1  # at which the evaluator logs the start of a node
_current = threading.local()


class _Evaluator(ReferenceEvaluator):
    def _init(self) -> None:
        """Where the operator schemas are older than the evaluator, `axes` is passed as an attribute and an input."""
        super()._init()
        for step in self.rt_nodes_:
            if step.onnx_node.op_type.startswith("Reduce") and len(step.onnx_node.input) > 1:
                step.attributes_names_.discard("axes")

    def _load_impl(self, node: onnx.NodeProto, input_types: Any = None) -> Any:
        own = None if node.domain else corrected(node.op_type, self.opsets[""])
        return own or super()._load_impl(node, input_types)

    def _log(self, level: int, pattern: str, *args: Any) -> None:
        """The one hook that is called before every node, in loop bodies too."""
        if level == _NODE_LEVEL:
            _current.run.before_node(self)


class ReferenceSession(Session):
    engine = "reference"

    def __init__(self, model: OnnxModel) -> None:
        self.inputs, self.outputs = model.inputs, model.outputs
        model = upgraded(inlined(model))
        source, self.steered = model.proto, depends_on_caller(model)
        try:
            # Fed like inputs, since the evaluator reads neither sparse tensors nor external data from memory.
            self.constants = {tensor.name: _constant(model, tensor) for tensor in source.graph.initializer}
            self.constants |= {sparse.values.name: _dense(sparse) for sparse in source.graph.sparse_initializer}
        except Exception as error:
            raise translate(error, InvalidModel, "an initialiser of the ONNX model is damaged") from None
        graph = onnx.helper.make_graph(source.graph.node, "model", source.graph.input, source.graph.output)
        graph.value_info.extend(source.graph.value_info)
        proto = onnx.ModelProto(opset_import=source.opset_import, functions=source.functions, graph=graph)
        self.nodes = proto.graph.node  # a reference into the source would keep a second copy of its weights
        for entry in proto.opset_import:
            entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
        try:
            self.evaluator = _Evaluator(proto)
        except Exception as error:
            text = str(error).split(", known functions")[0].split(", available implementations")[0]
            raise translate(error, Unsupported, "the reference engine cannot run the model", text) from None

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return _ReferenceRun(self, inputs)

    def optimized(self) -> list[Node]:
        return [Node(node.op_type, tuple(node.input), tuple(node.output)) for node in self.nodes]

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        events, origin = [], time.perf_counter()
        for _ in range(runs):
            run = _ReferenceRun(self, inputs)
            run()
            for node, start, end in zip(self.nodes, run.starts, [*run.starts[1:], time.perf_counter()], strict=False):
                events.append(trace_event(node.name, node.op_type, (start - origin) * 1e6, (end - start) * 1e6))
        return events


class _ReferenceRun(Run):
    def __init__(self, session: ReferenceSession, inputs: Sequence[Array | None]) -> None:
        self._session, self._inputs, self._cancelled = session, inputs, False
        self.starts: list[float] = []

    def __call__(self) -> Sequence[Array]:
        session, _current.run, self.starts = self._session, self, []
        # Copies, because some operators write to their operands.
        given = {s.name: x.copy() for s, x in zip(session.inputs, self._inputs, strict=True) if x is not None}
        try:
            with np.errstate(all="ignore"):
                results = session.evaluator.run(None, session.constants | given)
                return [_conform(result, spec) for result, spec in zip(results, session.outputs, strict=True)]
        except Exception as error:
            if self._cancelled:
                raise Cancelled("the execution was cancelled") from None
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            if isinstance(cause, NotImplementedError | ImportError):
                raise translate(cause, Unsupported, "the reference engine cannot run the model") from None
            raise run_failure(cause, "the reference engine", session.steered) from None
        finally:
            _current.run = None

    def before_node(self, evaluator: _Evaluator) -> None:
        if self._cancelled:
            raise InterruptedError
        if evaluator is self._session.evaluator:
            self.starts.append(time.perf_counter())

    def cancel(self) -> None:
        self._cancelled = True


def _constant(model: OnnxModel, tensor: onnx.TensorProto) -> Array:
    if tensor.data_location != tensor.EXTERNAL:
        array = onnx.numpy_helper.to_array(tensor)
    elif (element := ElementType(tensor.data_type)) in PACKED_BITS:
        raw = bytes(model.external_bytes(tensor))
        array = onnx.numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=element, raw_data=raw))
    else:
        array = decode(model.external_bytes(tensor), element, tensor.dims)
    array.flags.writeable = False  # or one execution could leave something for the next
    return array


def _dense(sparse: onnx.SparseTensorProto) -> Array:
    values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(math.prod(sparse.dims), values.dtype)
    dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), sparse.dims)] = values
    return dense.reshape(sparse.dims)


def _conform(result: Any, spec: TensorSpec) -> Array:
    """The evaluator may give a Python scalar, a wider type, or NumPy's fixed-width strings."""
    return np.asarray(result, spec.type.dtype, order="C")


def check(options: Options) -> None:
    if options.device.lower() not in ("", "cpu"):
        raise Unsupported(f"the reference engine has no device {options.device!r}; it has: cpu")


def open_onnx(model: OnnxModel, options: Options) -> Session:
    _ = model.inputs, model.outputs  # their faults have better messages than the checker's
    validate(model.proto)
    return ReferenceSession(model)
