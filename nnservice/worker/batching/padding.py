"""Finding which axes may be padded and trimmed, and showing that padding changes no answer."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnservice.engines.interface import Session
from nnservice.engines.trial import Inputs
from nnservice.errors import Error, InvalidArgument
from nnservice.model.signature import TensorSpec, index_of
from nnservice.numerics.compare import is_float
from nnservice.numerics.elements import Array
from nnservice.v1 import service_pb2 as pb
from nnservice.worker.batching.examples import CannotBatch, Examples
from nnservice.worker.batching.layout import OTHER, BatchLayout
from nnservice.worker.batching.rows import Differ, run_joined

_TRANSFORMER_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "input_mask", "segment_ids")
_LONG = 130


def fills(specs: Sequence[TensorSpec], options: pb.ModelOptions) -> dict[int, float]:
    """The value to pad with, by the position of each input that is to be padded."""
    found = {index: 0.0 for index, spec in enumerate(specs) if options.pad_auto and spec.name in _TRANSFORMER_INPUTS}
    for name, value in options.pad.items():
        index = index_of(specs, name, "input")
        dtype = specs[index].type.dtype
        with np.errstate(all="ignore"):
            stored = np.array(value).astype(dtype)
        fits = np.isfinite(stored) == np.isfinite(value) if is_float(stored) else dtype.kind != "O" and stored == value
        if not fits:
            raise InvalidArgument(f"input {name!r} is {specs[index]}, and cannot be padded with {value:g}")
        found[index] = value
    return found


def establish_padding(
    session: Session, layout: BatchLayout, examples: Examples, values: Mapping[int, float], differ: Differ
) -> BatchLayout:
    if not values:
        raise CannotBatch(f"pad='auto' knows only inputs named {', '.join(_TRANSFORMER_INPUTS)}")
    reasons = []
    # Axes of one name share a length. If the model needs more of them to be equal, their order decides.
    for candidate in dict.fromkeys(_with_lengths(session.inputs, layout, values, by_name) for by_name in (True, False)):
        try:
            return _trial(session, candidate, examples, differ)
        except CannotBatch as reason:
            reasons.append(str(reason))
        except (Error, MemoryError) as error:
            reasons.append(f"a padded batch does not run ({error})")
    raise CannotBatch(reasons[-1])


def _with_lengths(
    specs: Sequence[TensorSpec], layout: BatchLayout, values: Mapping[int, float], by_name: bool
) -> BatchLayout:
    lengths: dict[Hashable, int] = {}
    inputs = list(layout.inputs)
    for index, value in sorted(values.items()):
        spec, tensor = specs[index], inputs[index]
        if tensor is None or tensor.axis is None:
            raise CannotBatch(f"input {spec.name!r} has no batch axis")
        roles, shape = list(tensor.roles), spec.shape or ("",) * len(tensor.roles)
        free = [axis for axis, role in enumerate(roles) if role == OTHER and isinstance(shape[axis], str)]
        for position, axis in enumerate(free):
            roles[axis] = lengths.setdefault((by_name and shape[axis]) or position, len(lengths))
        inputs[index] = replace(tensor, roles=tuple(roles), fill=value)
    if not lengths:
        raise CannotBatch("the inputs to pad have no free axis but the batch")
    return replace(layout, inputs=tuple(inputs))


def _trial(session: Session, layout: BatchLayout, examples: Examples, differ: Differ) -> BatchLayout:
    extents = layout.measure(examples.row)
    if extents is None:
        raise CannotBatch("the inputs to pad differ in length")
    usual, base = extents.lengths, examples.run(examples.row)
    scale = (2 + _LONG / min(usual)) ** 2
    for number, length in enumerate(usual):
        answered: dict[int, tuple[Inputs, list[Array]]] = {}
        for other in sorted({1, length // 2 or 1, length - 1 or 1, length, length + 1, max(2 * length, _LONG)}):
            request = examples.request(1, (*usual[:number], other, *usual[number + 1 :]), layout)
            if results := examples.try_run(request, scale):
                answered[other] = request, results
        if len(answered) < 2:
            raise CannotBatch(f"the model does not run when only the inputs to pad have another length than {length}")
        layout = _with_trimming(session.outputs, layout, number, base, {n: pair[1] for n, pair in answered.items()})

        requests, alone = zip(*answered.values(), strict=True)
        for got, want in zip(run_joined(examples, layout, requests, scale), alone, strict=True):
            if difference := differ(got, want):
                raise CannotBatch(f"padding changes the answer: {difference}")
        short, longer = requests[max(0, len(requests) - 3)], requests[max(1, len(requests) - 2)]
        for index, odd, is_blank in _odd_requests(layout, short):
            if (want := examples.try_run(odd, scale)) is None:
                continue
            if difference := differ(run_joined(examples, layout, [odd, longer], scale)[0], want):
                if not is_blank:
                    raise CannotBatch(f"padding changes the answer for some values: {difference}")
                inputs = [replace(t, is_mask=True) if t and i == index else t for i, t in enumerate(layout.inputs)]
                layout = replace(layout, inputs=tuple(inputs))
    return layout


def _with_trimming(
    specs: Sequence[TensorSpec], layout: BatchLayout, number: int, base: list[Array], results: dict[int, list[Array]]
) -> BatchLayout:
    """Mark the axes of the outputs that follow one length."""
    outputs = []
    for index, (spec, tensor) in enumerate(zip(specs, layout.outputs, strict=True)):
        roles, shapes = list(tensor.roles), {length: each[index].shape for length, each in results.items()}
        for axis, extent in enumerate(base[index].shape):
            found = [shape[axis] if len(shape) == len(roles) else None for shape in shapes.values()]
            if found == list(shapes):
                roles[axis] = number
            elif set(found) != {extent}:
                raise CannotBatch(
                    f"output {spec.name!r} cannot be trimmed: for lengths {list(shapes)}, its axis {axis} is {found}"
                )
        outputs.append(replace(tensor, roles=tuple(roles)))
    return replace(layout, outputs=tuple(outputs))


def _odd_requests(layout: BatchLayout, request: Inputs) -> Iterator[tuple[int, Inputs, bool]]:
    """For each padded input: values all below its padding and all above it, which a maximum or minimum would
    confuse with the padding, and then the padding itself. The last is marked as blank."""
    for index, (tensor, array) in enumerate(zip(layout.inputs, request, strict=True)):
        if tensor and array is not None and max(tensor.roles, default=OTHER) >= 0:
            is_constant = (array == array.flat[0]).all()  # as a mask is, for which other values mean nothing
            for offset in (0,) if is_constant else (-1, 1, 0):
                yield index, Examples.filled(request, [index], tensor.fill + offset), not offset
