"""A config's `sequence_batching`: the control inputs and the initial state, checked against the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnservice.daemon.repository.config.tensors import ELEMENTS
from nnservice.daemon.request import Tensor
from nnservice.errors import InvalidArgument, InvalidModel
from nnservice.model.signature import TensorSpec, index_of
from nnservice.numerics.elements import Bytes, ElementType, Shape, decode, encode
from nnservice.state.pairs import StatePairs, zeros
from nnservice.v1 import service_pb2 as pb

MAX_INITIAL_BYTES = 1 << 30
_START, _READY, _END, _ID = range(4)
_DEFAULT_IDLE_MICROSECONDS = 1_000_000
_FLAGS = {
    "int32_false_true": ElementType.INT32,
    "fp32_false_true": ElementType.FLOAT32,
    "bool_false_true": ElementType.BOOL,
}
_IDS = (ElementType.UINT64, ElementType.INT64, ElementType.UINT32, ElementType.INT32, ElementType.STRING)


class _Control(NamedTuple):
    kind: int
    tensor: Tensor
    values: tuple[bytes, ...]
    """For false and for true. The input that takes the sequence's id has none."""


class Sequences(NamedTuple):
    controls: list[_Control]
    initial: dict[int, tuple[Shape, Bytes]]
    """By the position of its pair."""
    idle_seconds: float

    def control_inputs(self, id_: int | str, start: bool, end: bool) -> list[tuple[Tensor, bytes]]:
        flags = {_START: start, _READY: True, _END: end}
        return [
            (tensor, values[flags[kind]]) if values else _id_input(tensor, id_)
            for kind, tensor, values in self.controls
        ]


def read_sequences(config: Any, info: pb.ModelInfo, read: Callable[[str], bytes]) -> Sequences:
    """`read` gives the contents of a file of initial state."""
    batching, pairs = config.sequence_batching, StatePairs(info)
    batching.max_sequence_idle_microseconds = batching.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS
    try:
        controls = [_control(given, pairs.step_inputs) for given in batching.control_input]
        initial = {}
        for state in batching.state:
            position = pairs.position(state.input_name)
            initial[position] = _initial(state, pairs.specs[position], config.max_batch_size > 0, read)
        if len({control.kind for control in controls}) < len(controls):
            raise InvalidModel("two control inputs have the same kind")
        if len(initial) < len(batching.state):
            raise InvalidModel("two states have the same input_name")
    except InvalidArgument as error:
        raise InvalidModel(f"its config's sequence_batching does not fit the model: {error}") from None
    return Sequences(controls, initial, batching.max_sequence_idle_microseconds / 1e6)


def _control(given: Any, inputs: tuple[TensorSpec, ...]) -> _Control:
    spec, where = inputs[index_of(inputs, given.name, "input")], f"control input {given.name!r}"
    if len(given.control) != 1 or given.control[0].kind not in (_START, _READY, _END, _ID):
        raise InvalidModel(f"{where} needs exactly one control")
    control, shape = given.control[0], (1,) * (1 if spec.shape is None else len(spec.shape))
    lists = {element: getattr(control, field) for field, element in _FLAGS.items() if getattr(control, field)}
    if control.kind == _ID:
        if lists or ELEMENTS.get(control.data_type) not in _IDS:
            raise InvalidModel(
                f"{where} needs a data_type that is a string or an integer of 32 or 64 bits, and no values"
            )
        element, values = ELEMENTS[control.data_type], list[float]()
    elif [len(values) for values in lists.values()] == [2]:
        element, values = lists.popitem()
    else:
        raise InvalidModel(f"{where} needs two values, in exactly one of {', '.join(_FLAGS)}")
    if element is not spec.type or not spec.admits(shape):
        raise InvalidModel(f"{where} is one {element}, but the model's is {spec}")
    tensor = Tensor(spec.name, element, shape, element.nbytes(shape))
    return _Control(control.kind, tensor, tuple(bytes(encode(np.array(value, element.dtype))) for value in values))


def _id_input(tensor: Tensor, id_: int | str) -> tuple[Tensor, bytes]:
    if isinstance(id_, str) != (tensor.type is ElementType.STRING):
        raise InvalidArgument(f"sequence_id is {id_!r}, but the model takes it as {tensor.type}")
    if isinstance(id_, str):
        return tensor._replace(length=len(data := bytes(encode(np.array(id_, object))))), data
    if id_ >> 8 * tensor.length:
        raise InvalidArgument(f"sequence_id is {id_}, which does not fit the model's {tensor.type}")
    return tensor, id_.to_bytes(tensor.length, "little")


def _initial(state: Any, spec: TensorSpec, batched: bool, read: Callable[[str], bytes]) -> tuple[Shape, Bytes]:
    """Without an initial_state, it is zeros with each free extent at 1."""
    where, dims = f"state {state.input_name!r}", [1 if extent == -1 else extent for extent in state.dims]
    if len(state.initial_state) > 1:
        raise InvalidModel(f"{where} has more than one initial_state")
    for given in state.initial_state:
        fits = len(given.dims) == len(dims) and all(b in (a, -1) for a, b in zip(given.dims, state.dims, strict=True))
        if given.data_type != state.data_type or not fits or not given.WhichOneof("state_data"):
            raise InvalidModel(f"the initial_state of {where} needs its data_type and dims, and zero_data or data_file")
        dims = given.dims
    shape = (1,) * batched + tuple(dims)
    if ELEMENTS.get(state.data_type) is not spec.type or min(shape, default=0) < 0 or not spec.admits(shape):
        raise InvalidModel(f"{where} begins with another data_type or dims than the model's {spec}")
    if spec.type.nbytes(shape) > MAX_INITIAL_BYTES:
        raise InvalidModel(f"{where} begins with more than {MAX_INITIAL_BYTES} bytes")
    if not (state.initial_state and (name := state.initial_state[0].data_file)):
        return shape, encode(zeros(spec.type, shape))
    data = read(name) if spec.type is ElementType.STRING else read(name)[: spec.type.nbytes(shape)]
    try:
        decode(data, spec.type, shape)
    except InvalidArgument as error:
        raise InvalidModel(f"the data_file of {where}, {name!r}, {error}") from None
    return shape, data
