"""ANeuralNetworksModel: a graph that is built call by call, and checked as it grows."""

import graphlib
import heapq
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from nnservice import model as graphs
from nnservice.errors import InvalidArgument, InvalidModel
from nnservice.model import Lifetime, Op, Operand, OperandType, Operation, Subgraph
from nnservice.model.limits import check_counts
from nnservice.model.validation import validate
from nnservice.ndk import operands
from nnservice.ndk.codes import MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES
from nnservice.ndk.devices import chosen_devices, client
from nnservice.ndk.exports import Pointer, bytes_at, export, export_free, items, require_index
from nnservice.ndk.handles import Finishable
from nnservice.numerics.elements import encode, view
from nnservice.ops import DECLARATIONS
from nnservice.ops.call import Call
from nnservice.ops.signature import Mismatch, Slot, match

if TYPE_CHECKING:
    from nnservice.ndk.memory import Memory

# An operand without a value may yet be made an input. Until `finish` it counts as one, which the checks allow most.
_UNDECIDED = Lifetime.SUBGRAPH_INPUT
_INDEX_LISTS = "uint32_t inputCount, const uint32_t* inputs, uint32_t outputCount, const uint32_t* outputs"


class Model(Finishable):
    graph: graphs.Model
    """Once it is finished."""

    def __init__(self) -> None:
        super().__init__()
        self._operands: list[Operand] = []
        self._operations: list[Operation] = []
        self._inputs: tuple[int, ...] = ()
        self._outputs: tuple[int, ...] = ()
        self._relaxed = False
        self._subgraphs: list[Subgraph] = []  # those after the main one
        self._subgraph_numbers: dict[int, int] = {}  # by the address of the model that each came from
        self._run_order: list[int] = []

    @staticmethod
    @export("Model_create(Model** model)")
    def create() -> "Model":
        """Make an empty model."""
        return Model()

    @export_free("Model")
    def free(self) -> None:
        """Free a model. Its compilations keep working."""
        super().free()

    @export("Model_addOperand(Model* model, const OperandType* type)")
    def add_operand(self, kind: Pointer) -> None:
        """Add an operand. Operands are numbered from 0 in the order of these calls."""
        self.require_unsealed()
        check_counts(1, len(self._operands) + 1)
        self._operands.append(replace(operands.read_type(kind), lifetime=_UNDECIDED))

    @export("Model_setOperandValue(Model* model, int32_t index, const void* buffer[length], size_t length)")
    def set_operand_value(self, index: int, buffer: Pointer, length: int) -> None:
        """Make an operand constant, or omit it with NULL and 0. Keep a buffer of over 128 bytes until `finish`."""
        operand = self._operand(index)
        if (data := bytes_at(buffer, length)) is None:
            self._operands[index] = replace(operand, lifetime=Lifetime.NO_VALUE, data=None, subgraph=0)
            return
        data = self._constant(index, data)
        value = bytes(data) if length <= MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES else data
        self._operands[index] = replace(operand, lifetime=Lifetime.CONSTANT_COPY, data=value)

    @export(
        "Model_setOperandValueFromMemory"
        "(Model* model, int32_t index, const Memory* memory, size_t offset, size_t length)"
    )
    def set_operand_value_from_memory(self, index: int, memory: "Memory", offset: int, length: int) -> None:
        """Make an operand constant, with a value in memory from a descriptor. It is read when the model is compiled."""
        operand = self._operand(index)
        data = self._constant(index, memory.region(offset, length).memory)
        self.use(memory)
        self._operands[index] = replace(operand, lifetime=Lifetime.CONSTANT_REFERENCE, data=data)

    @export("Model_setOperandValueFromModel(Model* model, int32_t index, const Model* value)")
    def set_operand_value_from_model(self, index: int, value: "Model") -> None:
        """Make an operand of type MODEL refer to a finished model, for IF or WHILE."""
        value.require_finished()
        operand = self._operand(index)
        if operand.type is not OperandType.SUBGRAPH:
            raise InvalidArgument(f"operand {index} has type {operand.type}, not MODEL")
        if value.address not in self._subgraph_numbers:
            first = len(self._subgraphs) + 1
            check_counts(first + len(value.graph.subgraphs))
            self._subgraphs += [_renumbered(subgraph, first) for subgraph in self.use(value).graph.subgraphs]
            self._subgraph_numbers[value.address] = first
        number = self._subgraph_numbers[value.address]
        self._operands[index] = replace(operand, lifetime=Lifetime.SUBGRAPH, subgraph=number, data=None)

    @export(
        "Model_setOperandSymmPerChannelQuantParams"
        "(Model* model, int32_t index, const SymmPerChannelQuantParams* channelQuant)"
    )
    def set_channel_scales(self, index: int, given: Pointer) -> None:
        """Give the scales that each operand of type TENSOR_QUANT8_SYMM_PER_CHANNEL needs."""
        operand = self._operand(index)
        scaled = replace(operand, channel_scales=items(given.scales, given.scaleCount), channel_dim=given.channelDim)
        operands.check(scaled, f"operand {index}")
        self._operands[index] = scaled

    @export(f"Model_addOperation(Model* model, OperationType type, {_INDEX_LISTS})")
    def add_operation(self, code: int, *lists: Any) -> None:
        """Add an operation, in any order. The counts and types of its operands are checked now."""
        self.require_unsealed()
        if not Op(code).known:
            raise InvalidArgument(f"the operation has type {code}, but operation types go from 0 to {max(Op):d}")
        check_counts(1, operations=len(self._operations) + 1)
        self._operations.append(Operation(Op(code), *self._read_indexes(*lists)))
        try:
            self._check_last_operation()
        except BaseException:
            self._operations.pop()
            raise

    @export(f"Model_identifyInputsAndOutputs(Model* model, {_INDEX_LISTS})")
    def identify_inputs_and_outputs(self, *lists: Any) -> None:
        """Say which operands an execution gives and gets."""
        self.require_unsealed()
        inputs, outputs = self._read_indexes(*lists)
        taken = {*self._inputs, *self._outputs}
        for index in inputs + outputs:
            if index in taken or self._operands[index].lifetime is not _UNDECIDED:
                raise InvalidArgument(f"operand {index} is already an input, an output or a constant")
            taken.add(index)
        self._inputs, self._outputs = inputs, outputs

    @export("Model_relaxComputationFloat32toFloat16(Model* model, bool allow)")
    def relax(self, allow: bool) -> None:
        """Allow float32 to be computed with the range and precision of float16."""
        self.require_unsealed()
        self._relaxed = allow

    @export("Model_finish(Model* model)")
    def finish(self) -> None:
        """Check the whole model. After this it cannot be changed."""
        self.require_unsealed()
        self.sealed = True
        roles = dict.fromkeys(self._inputs, Lifetime.SUBGRAPH_INPUT)
        roles |= dict.fromkeys(self._outputs, Lifetime.SUBGRAPH_OUTPUT)
        for index, operand in enumerate(self._operands):
            if operand.lifetime is _UNDECIDED:
                self._operands[index] = replace(operand, lifetime=roles.get(index, Lifetime.TEMPORARY_VARIABLE))
            elif operand.lifetime is Lifetime.CONSTANT_COPY and isinstance(operand.data, memoryview):
                self._operands[index] = replace(operand, data=bytes(operand.data))
        self._run_order = _run_order(self._operations)
        operations = tuple(self._operations[position] for position in self._run_order)
        main = Subgraph(tuple(self._operands), operations, self._inputs, self._outputs)
        self.graph = graphs.Model((main, *self._subgraphs), self._relaxed)
        validate(self.graph)
        for position in range(len(operations)):
            Call(self.graph, 0, position, operands.MAX_BYTES)
        self.finished = True

    @export(
        "Model_getSupportedOperationsForDevices"
        "(const Model* model, const Device* const* devices, uint32_t numDevices, bool* supportedOps)"
    )
    def get_supported_operations(self, devices: Pointer, count: int, supported: Pointer) -> None:
        """For each operation, in the order in which they were added: whether any of the devices can run it."""
        chosen = chosen_devices(devices, count)
        self.require_finished()
        answers = [client().supported_operations(self.graph, engine=device.engine) for device in chosen]
        for position, *each in zip(self._run_order, *answers, strict=True):
            supported[position] = any(answer.supported for answer in each)

    def _operand(self, index: int) -> Operand:
        """An operand that may still be changed."""
        self.require_unsealed()
        require_index(index, len(self._operands), "operand")
        return self._operands[index]

    def _constant(self, index: int, data: memoryview) -> memoryview:
        """The caller's bytes as the operand's value, which is little-endian."""
        operand = self._operands[index]
        if (size := operands.size_of(operand)) != len(data):
            takes = "has unknown dimensions" if size is None else f"takes {size}"
            raise InvalidArgument(f"the value has {len(data)} bytes, but operand {index} ({operand}) {takes}")
        return encode(view(data, operand.type.element, operand.dims))

    def _read_indexes(
        self, input_count: int, inputs: Pointer, output_count: int, outputs: Pointer
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        lists = items(inputs, input_count), items(outputs, output_count)
        require_index(max(lists[0] + lists[1]), len(self._operands), "operand")
        return lists

    def _check_last_operation(self) -> None:
        position, operation = len(self._operations) - 1, self._operations[-1]
        try:
            inputs, _ = match(DECLARATIONS[operation.type], operation, self._operands)
        except Mismatch as mismatch:
            where = f"operation {position} ({operation.type}){f', {mismatch.slot}' if mismatch.slot else ''}"
            raise InvalidModel(f"{where}: {mismatch}") from None
        if not any(map(_may_change, inputs)):
            # Lists stand in for the tuples, since copying them for each operation would take quadratic time.
            main = Subgraph(cast(Any, self._operands), cast(Any, self._operations), (), ())
            Call(graphs.Model((main, *self._subgraphs)), 0, position, operands.MAX_BYTES)


def _may_change(slot: Slot) -> bool:
    """Whether a later call could change how the operation's rules judge this input. Then they wait for `finish`."""
    operand = slot.operand
    if operand.type is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL and operand.channel_scales is None:
        return True
    may_be_omitted = slot.param.optional and operand.type.is_tensor
    return operand.lifetime is _UNDECIDED and (may_be_omitted or operand.type is OperandType.SUBGRAPH)


def _renumbered(subgraph: Subgraph, shift: int) -> Subgraph:
    shifted = (replace(each, subgraph=each.subgraph + shift) if each.subgraph else each for each in subgraph.operands)
    return replace(subgraph, operands=tuple(shifted))


def _run_order(operations: list[Operation]) -> list[int]:
    """Their positions, with each writer before its readers, and otherwise as they were added."""
    writers = {index: position for position, operation in enumerate(operations) for index in operation.outputs}
    sorter = graphlib.TopologicalSorter(
        {n: [writers[index] for index in each.inputs if index in writers] for n, each in enumerate(operations)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise InvalidModel(f"operations {error.args[1][:20]} form a cycle") from None
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order
