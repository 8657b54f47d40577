"""What a served model's config.pbtxt makes of a request. It is decided once, with the request's plan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnservice.channel.layout import Layout
from nnservice.daemon.classification import can_rank, classify
from nnservice.daemon.repository.config.steps import version_of
from nnservice.daemon.repository.config.tensors import Declared, Interface
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import Description, Tensor
from nnservice.daemon.resources.leases import NICE_PER_PRIORITY
from nnservice.errors import InvalidArgument
from nnservice.model.signature import TensorSpec, positions_of
from nnservice.numerics.elements import Bytes, ElementType, Shape, decode, encode

_LOWEST_NICE = 2 * NICE_PER_PRIORITY
_DELAY = 1  # the timeout_action that keeps a late request


class Output(NamedTuple):
    name: str
    type: ElementType
    shape: Shape
    data: Bytes | None
    """Little-endian. None if it was written to shared memory."""


class DeclaredRequest:
    """A request in terms of the tensors that a config declares, which may be fewer than the model's, or reshaped."""

    def __init__(self, asked: Description, served: Served, find: Callable[[str, str], Served], is_step: bool) -> None:
        self._served, self._find = served, find
        interface, own = _interface_for(asked, served), served.signature
        order = positions_of(interface.inputs, asked.inputs, "input")
        given = [
            (interface.inputs[index], _checked(interface.inputs[index], tensor, is_step))
            for index, tensor in zip(order, asked.inputs, strict=True)
        ]
        present = [(spec, tensor) for spec, tensor in given if not tensor.omitted]
        for spec in set(interface.inputs) - {spec for spec, _ in present}:
            if not spec.optional:
                raise InvalidArgument(f"input {spec.name!r} ({spec}) is missing")
        self.rows = _rows(served, [tensor for _, tensor in present])

        wanted = asked.outputs or [Tensor(spec.name) for spec in interface.outputs]
        order = positions_of(interface.outputs, wanted, "output")
        self.wanted = [(interface.outputs[index], tensor) for index, tensor in zip(order, wanted, strict=True)]
        self.classifies = any(tensor.classes for tensor in wanted)
        for spec, tensor in self.wanted:
            if tensor.classes and (tensor.place or not can_rank(spec.type)):
                raise InvalidArgument(f"classification of {spec.name!r} ({spec}) needs numbers, and no shared memory")

        self.description = _scheduled(asked, served.config)._replace(
            inputs=[
                tensor._replace(name=own.inputs[spec.index].name, shape=spec.to_model(tensor.shape))
                for spec, tensor in present
            ],
            outputs=[tensor._replace(name=own.outputs[spec.index].name) for spec, tensor in self.wanted],
        )
        """The same request in terms of the model's own tensors."""

    def outputs(self, layout: Layout) -> list[Output]:
        """Those that were asked for, in that order. With `classifies`, this takes time that grows with their size."""
        if layout.insufficient:
            raise InvalidArgument(f"the shared memory is too small: {layout.result.error.message}")
        outputs = []
        for spec, tensor in self.wanted:
            shape, data = spec.from_model(tuple(layout.result.outputs[spec.index].shape)), layout.outputs[spec.index]
            if tensor.classes and data is not None:
                labels = self._labels(self._served, spec.name)
                classes = classify(decode(data, spec.type, shape), tensor.classes, self._served.batched, labels)
                outputs.append(Output(tensor.name, ElementType.STRING, classes.shape, encode(classes)))
            else:
                outputs.append(Output(tensor.name, spec.type, shape, data))
        return outputs

    def _labels(self, served: Served, output: str) -> Sequence[bytes]:
        """An ensemble's output that has none of its own has those of the step that writes it."""
        if served.model is None and output not in served.labels:
            for step in served.config.ensemble_scheduling.step:
                for own, name in step.output_map.items():
                    if name == output:
                        return self._labels(self._find(step.model_name, version_of(step)), own)
        return served.labels.get(output, ())


def fitted(spec: TensorSpec, shape: Shape) -> Shape:
    """Between the steps of an ensemble, a batch of one row gains or loses its first axis if it must."""
    forms = (shape, (1, *shape), shape[1:] if shape[:1] == (1,) else shape)
    return next(filter(spec.admits, forms), shape)


def _interface_for(asked: Description, served: Served) -> Interface:
    """Left to itself, Triton shows a vector [N] as a batch [N, 1]. We take it either way, and answer in kind."""
    interface = served.interface
    if interface.guessed:
        vectors = {spec.name for spec in interface.inputs if spec.reshape == (-1,)}
        if any(tensor.name in vectors and len(tensor.shape) == 1 for tensor in asked.inputs):
            return Interface.of(served.signature)
    return interface


def _checked(spec: Declared, tensor: Tensor, is_step: bool) -> Tensor:
    if tensor.omitted:
        return tensor
    shape = fitted(spec, tensor.shape) if is_step or spec.shape == () else tensor.shape
    if tensor.type is not spec.type and not tensor.rounding:
        raise InvalidArgument(f"input {spec.name!r} is {tensor.type}, but the model takes {spec}")
    if not spec.admits(shape):
        raise InvalidArgument(f"input {spec.name!r} has shape {list(shape)}, but the model takes {spec}")
    return tensor._replace(shape=shape)


def _rows(served: Served, inputs: list[Tensor]) -> int:
    """How many inferences the statistics count it as."""
    limit, extents = served.interface.max_rows, [tensor.shape[0] for tensor in inputs if tensor.shape]
    if limit and len(set(extents)) > 1:
        raise InvalidArgument(f"the inputs are batches of different sizes: {extents}")
    if limit and extents and extents[0] > limit:
        raise InvalidArgument(f"the request has {extents[0]} rows, but the model's max_batch_size is {limit}")
    counted = served.batched and (served.config is not None or served.info.options.max_batch > 1)
    return extents[0] if extents and counted else 1


def _scheduled(asked: Description, config: Any) -> Description:
    """With its priority and limits on waiting. A client can lower its own work, but not raise it above others'."""
    level, step = asked.level, float(NICE_PER_PRIORITY)
    if config is not None and config.HasField("dynamic_batching"):
        batching = config.dynamic_batching
        if levels := batching.priority_levels:
            level = level if 0 < level <= levels else batching.default_priority_level
            step = min(step, _LOWEST_NICE / max(1, levels - 1))
        policies = batching.priority_queue_policy
        policy = policies[level] if levels and level in policies else batching.default_queue_policy
        limits = (policy.default_timeout_microseconds / 1e6, asked.timeout * policy.allow_timeout_override)
        wait = 0 if policy.timeout_action == _DELAY else min(filter(None, limits), default=0)
        asked = asked._replace(timeout=0, queue_timeout=wait, max_queue=policy.max_queue_size)
    return asked._replace(nice=max(asked.nice or 0, min(round(step * (level - 1)), _LOWEST_NICE)))
