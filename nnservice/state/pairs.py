"""Which of a model's outputs feed which of its inputs, and what those inputs hold before the first step."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from nnservice.channel.wire import Argument
from nnservice.errors import Error, InvalidArgument, Unsupported
from nnservice.model.signature import Signature, TensorSpec, index_of
from nnservice.numerics.elements import Array, ElementType, Shape
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

Form: TypeAlias = tuple[tuple[Shape, int], ...]
"""The shape and the length in bytes of each tensor of a state."""

ABSENT = ((), 0)
"""In a Form, a variable that has not been written yet."""

# An encoder's part of a cache is the same at every step, and merged exports return a dummy for it after the first.
_CACHE = re.compile(r"past_key_values(\.\d+(?:\.decoder)?\.(?:key|value))")


def resolve_pairs(options: pb.ModelOptions, signature: Signature) -> list[pb.StatePair]:
    """The pairs that the options ask for, checked, and in the order of their inputs."""
    inputs, outputs = signature
    named = dict(options.state)
    if options.state_auto:
        offered = {name for spec in outputs for name in (spec.name, *spec.aliases)}
        found = {spec.name: f"present{match[1]}" for spec in inputs if (match := _CACHE.fullmatch(spec.name))}
        if not (found := {name: output for name, output in found.items() if output in offered}):
            raise InvalidArgument(
                "state='auto' pairs inputs such as 'past_key_values.0.key' with outputs such as 'present.0.key', "
                "but the model has none; name the pairs, as in state={'input': 'output'}"
            )
        named = found | named
    try:
        pairs = sorted((index_of(inputs, a, "input"), index_of(outputs, b, "output")) for a, b in named.items())
    except InvalidArgument as error:
        raise InvalidArgument(f"`state` maps each input to the output that feeds it, but {error}") from None
    for side, specs in enumerate(signature):
        positions = [pair[side] for pair in pairs]
        if len(set(positions)) < len(positions):
            raise InvalidArgument(f"`state` names {specs[max(positions, key=positions.count)].name!r} twice")
    return [_pair(inputs[fed], outputs[feeding], options.state_auto) for fed, feeding in pairs]


def _pair(fed: TensorSpec, feeding: TensorSpec, is_cache: bool) -> pb.StatePair:
    shapes_fit = fed.shape is None or feeding.shape is None
    if fed.shape is not None and feeding.shape is not None and len(fed.shape) == len(feeding.shape):
        shapes_fit = all(a == b or str in (type(a), type(b)) for a, b in zip(fed.shape, feeding.shape, strict=True))
    if not shapes_fit or (fed.type, fed.scale, fed.zero_point) != (feeding.type, feeding.scale, feeding.zero_point):
        raise InvalidArgument(
            f"output {feeding.name!r} ({feeding}) cannot feed input {fed.name!r} ({fed}): "
            "they differ in type, shape or quantisation"
        )
    shape = _empty_cache(fed) if is_cache and fed.fixed_shape is None else fed.fixed_shape
    return pb.StatePair(input=fed.name, output=feeding.name, initial_shape=shape, needs_initial=shape is None)


def _empty_cache(spec: TensorSpec) -> Shape | None:
    """One row of no tokens, if only one axis besides the batch is free."""
    shape = spec.shape or ()
    if sum(isinstance(extent, str) for extent in shape[1:]) != 1:
        return None
    return tuple(int(axis == 0) if isinstance(extent, str) else extent for axis, extent in enumerate(shape))


class StatePairs:
    """A model's state: its pairs, and then the engine's variables, each as one more input and output."""

    def __init__(self, info: pb.ModelInfo) -> None:
        if info.hidden_state:
            raise Unsupported(f"the model keeps state that a stream cannot reach: {info.hidden_state}")
        inputs, outputs = Signature.unpack(info)
        self._pairs = list(info.state)
        for spec in map(TensorSpec.unpack, info.variables):
            while any(spec.name in (other.name, *other.aliases) for other in (*inputs, *outputs)):
                spec = replace(spec, name=spec.name + "_")
            inputs, outputs = (*inputs, replace(spec, aliases=())), (*outputs, replace(spec, aliases=()))
            self._pairs.append(pb.StatePair(input=spec.name, output=spec.name))
        self.signature, self._variables = Signature(inputs, outputs), len(info.state)
        self.inputs = [index_of(inputs, pair.input, "input") for pair in self._pairs]
        """The position of each pair's input in `signature`. `outputs` is the same for its output."""
        self.outputs = [index_of(outputs, pair.output, "output") for pair in self._pairs]
        self.specs = [inputs[index] for index in self.inputs]
        self.step_inputs = tuple(spec for index, spec in enumerate(inputs) if index not in self.inputs)
        """Those that the caller gives at each step. `step_outputs` are those that it gets by default."""
        self.step_outputs = tuple(spec for index, spec in enumerate(outputs) if index not in self.outputs)
        self._fed_by = {
            name: position
            for position, index in enumerate(self.outputs)
            for name in (outputs[index].name, *outputs[index].aliases)
        }

    def position(self, name: str) -> int:
        """Of the pair whose input has this name."""
        return index_of(self.specs, name, "state input")

    def fed_by(self, output: str) -> int | None:
        """The position of the pair that has this output, if any."""
        return self._fed_by.get(output)

    def check_not_state(self, name: str) -> None:
        if any(name in (spec.name, *spec.aliases) for spec in self.specs):
            raise InvalidArgument(f"input {name!r} is state, which the stream keeps; give its first value as `initial`")

    def default(self, position: int) -> Array | None:
        """None for a variable, whose first value the engine knows."""
        pair, spec = self._pairs[position], self.specs[position]
        if pair.needs_initial:
            raise InvalidArgument(f"state input {spec.name!r} is {spec}, so the stream needs its `initial` value")
        return zeros(spec.type, tuple(pair.initial_shape)) if position < self._variables else None

    def form_of(self, result: execution_pb2.Result) -> Form:
        """Of the state that a step has made."""
        return tuple([(tuple(each.shape[:]), each.length) for each in map(result.outputs.__getitem__, self.outputs)])

    def check(self, form: Form) -> None:
        """A step must not leave a state that the next cannot take."""
        admitted = None  # the tensors of a cache are all alike
        for pair, spec, (shape, _) in zip(self._pairs, self.specs, form, strict=True):
            if (spec.shape, shape) != admitted and not spec.admits(shape):
                raise Error(f"output {pair.output!r} has shape {list(shape)}, so it cannot feed {spec.name!r} ({spec})")
            admitted = spec.shape, shape

    def fitted(self, state: Sequence[Argument], given: Mapping[str, Shape]) -> list[Argument]:
        """An empty cache takes as many rows as the step has. `given` has the shapes of its inputs, by name."""
        if all(each.length for each in state):
            return list(state)
        extents = {
            name: extent
            for spec in self.step_inputs
            for name, extent in zip(spec.shape or (), given.get(spec.name, ()), strict=False)
            if name and isinstance(name, str)
        }
        return [
            each._replace(shape=(extents[spec.shape[0]], *each.shape[1:]))
            if 0 in each.shape[1:] and spec.shape and isinstance(spec.shape[0], str) and spec.shape[0] in extents
            else each
            for spec, each in zip(self.specs, state, strict=True)
        ]


def zeros(element: ElementType, shape: Shape) -> Array:
    return np.full(shape, "", object) if element is ElementType.STRING else np.zeros(shape, element.dtype)
