"""The inputs and outputs that a config declares, checked against the model's and completed from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nnservice.errors import Error, InvalidArgument, InvalidModel
from nnservice.model.signature import Signature, TensorSpec, index_of
from nnservice.numerics.elements import ElementType, Shape
from nnservice.v1.foreign import open_inference

_DEFAULT_MAX_BATCH_SIZE = 4  # what Triton assumes for a model that can batch, if the config leaves out its tensors

ELEMENTS = {
    value.number: ElementType[value.name.removeprefix("TYPE_").replace("FP", "FLOAT").replace("BF", "BFLOAT")]
    for value in open_inference.DataType.values[1:]
}
"""By a config's DataType."""
DATA_TYPES = {element: number for number, element in ELEMENTS.items()}


@dataclass(frozen=True)
class Declared(TensorSpec):
    """A tensor as clients of the Open Inference Protocol, and ensembles, see it."""

    index: int = field(kw_only=True)
    """Its place among the model's inputs, or outputs."""
    reshape: tuple[int, ...] | None = field(default=None, kw_only=True)
    """The model's shape for it, if that is another. Each -1 stands for the next free extent of `shape`."""

    @property
    def dims(self) -> tuple[int, ...]:
        """The protocol cannot say that a rank is unknown."""
        return (-1,) if self.shape is None else tuple(-1 if isinstance(n, str) else n for n in self.shape)

    @property
    def inside(self) -> "Declared":
        """As the model, or the steps of an ensemble, see it."""
        if self.reshape is None:
            return self
        return replace(self, shape=tuple("" if extent == -1 else extent for extent in self.reshape), reshape=None)

    def to_model(self, shape: Shape) -> Shape:
        """The shape that the model is given, for one that this input admits."""
        return shape if self.reshape is None else _carry(shape, self.dims, self.reshape)

    def from_model(self, shape: Shape) -> Shape:
        """The shape that the client is given, for one that the model gave this output."""
        if self.reshape is None:
            return shape
        if not compatible(shape, self.reshape):
            raise Error(f"output {self.name!r} has shape {list(shape)}, but its config says {[*self.reshape]}")
        return _carry(shape, self.reshape, self.dims)


class Interface(NamedTuple):
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    max_rows: int = 0
    """Above 0, the inputs of a request have the same first extent, which is at most this."""
    guessed: bool = False
    """Whether a config left all the tensors to the model."""

    @classmethod
    def of(cls, signature: Signature) -> "Interface":
        """For a model without a config."""
        inputs, outputs = (tuple(_as_it_is(spec, index) for index, spec in enumerate(specs)) for specs in signature)
        return cls(inputs, outputs)


def compatible(one: Sequence[int], other: Sequence[int]) -> bool:
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))


def declare(config: Any, signature: Signature | None) -> Interface:
    """Check the config's tensors against the model's, and fill in those that it leaves to the model.

    An ensemble has no `signature`, and is what its config says.
    """
    max_rows, guessed = config.max_batch_size, not (config.max_batch_size or config.input or config.output)
    if signature is None:
        inputs, outputs = (
            tuple(_declared(config, tensor, index) for index, tensor in enumerate(tensors))
            for tensors in (config.input, config.output)
        )
        return Interface(inputs, outputs, max_rows)
    if not (max_rows or (config.input and config.output)) and _can_batch(config, signature):
        config.max_batch_size = _DEFAULT_MAX_BATCH_SIZE  # reported, but nobody asked for it to be a limit
        if not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    sequences = config.sequence_batching
    fed = {control.name for control in sequences.control_input} | {state.input_name for state in sequences.state}
    inputs = _match(config, "input", signature.inputs, fed)
    outputs = _match(config, "output", signature.outputs, {state.output_name for state in sequences.state})
    given = {tensor.index for tensor in inputs}
    for index, spec in enumerate(signature.inputs):
        if index not in given and spec.name not in fed and not spec.optional:
            raise InvalidModel(f"the model needs the input {spec.name!r} ({spec}), which is not declared")
    return Interface(inputs, outputs, max_rows, guessed)


def _as_it_is(spec: TensorSpec, index: int) -> Declared:
    return Declared(**vars(spec), index=index)


def _carry(shape: Shape, source: Sequence[int], target: Sequence[int]) -> Shape:
    free = (extent for extent, pattern in zip(shape, source, strict=True) if pattern == -1)
    return tuple(next(free) if pattern == -1 else pattern for pattern in target)


def has_batch_axis(signature: Signature) -> bool:
    specs = [spec for spec in (*signature.inputs, *signature.outputs) if not spec.optional]
    return all(spec.shape and isinstance(spec.shape[0], str) for spec in specs)


def _can_batch(config: Any, signature: Signature) -> bool:
    ranks = {spec.name: len(spec.shape or ()) for spec in (*signature.inputs, *signature.outputs)}
    return has_batch_axis(signature) and all(
        len(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims) + 1 == ranks.get(tensor.name)
        for tensor in (*config.input, *config.output)
    )


def _match(config: Any, role: str, specs: Sequence[TensorSpec], internal: set[str]) -> tuple[Declared, ...]:
    """`internal` names the tensors that the daemon itself feeds and reads in a sequence."""
    tensors, found = getattr(config, role), list[Declared]()
    if not tensors:
        return tuple(
            _fill_in(config, role, spec, index)
            for index, spec in enumerate(specs)
            if spec.name not in internal and not (spec.optional and config.max_batch_size)
        )
    for tensor in tensors:
        try:
            index = index_of(specs, tensor.name, role)
        except InvalidArgument as error:
            raise InvalidModel(str(error)) from None
        if any(other.index == index for other in found):
            raise InvalidModel(f"{role} {tensor.name!r} is declared twice, under two of its names")
        found.append(_checked(config, role, tensor, specs[index], index))
    return tuple(found)


def _fill_in(config: Any, role: str, spec: TensorSpec, index: int) -> Declared:
    batched, own = config.max_batch_size > 0, _as_it_is(spec, index)
    tensor = getattr(config, role).add(name=spec.name, data_type=DATA_TYPES.get(spec.type, 0))
    tensor.dims[:] = own.dims[batched:] or [1]
    if spec.optional:
        tensor.optional = True
    if spec.shape is None or not tensor.data_type:
        return own
    if batched and len(spec.shape) == 1:
        tensor.reshape.SetInParent()
    return _checked(config, role, tensor, spec, index)


def _declared(config: Any, tensor: Any, index: int, scalar: bool = False) -> Declared:
    batch = (-1,) * (config.max_batch_size > 0)
    shape = tuple("" if extent == -1 else extent for extent in (*batch, *tensor.dims))
    reshape = () if scalar else (*batch, *tensor.reshape.shape) if tensor.HasField("reshape") else None
    optional = getattr(tensor, "optional", False)
    return Declared(tensor.name, ELEMENTS[tensor.data_type], shape, optional, index=index, reshape=reshape)


def _checked(config: Any, role: str, tensor: Any, spec: TensorSpec, index: int) -> Declared:
    where, rows = f"{role} {tensor.name!r}", config.max_batch_size
    declared = _declared(config, tensor, index, scalar=spec.shape == () and set(tensor.dims) <= {1})
    if declared.type != spec.type:
        raise InvalidModel(f"{where} has the data_type of {declared.type}, but the model's is {spec}")
    if spec.shape is None:
        return declared
    if rows and spec.shape and isinstance(spec.shape[0], int) and not rows == spec.shape[0] == 1:
        raise InvalidModel(f"max_batch_size is {rows}, but the first axis of the model's {where} is fixed: {spec}")
    if not compatible(declared.inside.dims, _as_it_is(spec, 0).dims):
        stated = f"reshape {tensor.reshape.shape}" if tensor.HasField("reshape") else f"dims {tensor.dims}"
        after = " after the batch axis that max_batch_size adds" * (rows > 0)
        raise InvalidModel(f"{where} has {stated}{after}, but the model's is {spec}")
    return declared
