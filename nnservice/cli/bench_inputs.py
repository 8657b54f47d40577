"""The requests that `nnservice bench` sends: inputs from files, and generated ones of the sizes asked for."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from nnservice.client.casting import cast
from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, Shape, native
from nnservice.numerics.samples import generate

_MAX_GENERATED_BYTES = 1 << 31
_MAX_REQUESTS = 64
_EXTENT = r"\d{1,12}(?:\.\.\d{1,12})?"

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""The least and the greatest extent of each axis."""


def parse_shape(text: str) -> tuple[str, Ranges]:
    if found := re.fullmatch(rf"(.+)=({_EXTENT}(?:[x,]{_EXTENT})*)", text):
        ends = [extent.split("..") for extent in re.split("[x,]", found[2])]
        ranges = tuple((int(pair[0]), int(pair[-1])) for pair in ends)
        if all(least <= greatest for least, greatest in ranges):
            return found[1], ranges
    raise argparse.ArgumentTypeError(f"{text!r} is not like x=1x3x224x224, batch=8 or sequence_length=4..32")


def make_requests(
    given: Mapping[str, Array], specs: Sequence[TensorSpec], sizes: Mapping[str, Ranges]
) -> list[dict[str, Array]]:
    """From the smallest to the largest, in even steps. All ranges move together, so equal ones stay equal."""
    count = min(_MAX_REQUESTS, 1 + max((high - low for ranges in sizes.values() for low, high in ranges), default=0))
    return [
        _complete(
            given,
            specs,
            {name: tuple(round(low + (high - low) * step) for low, high in ranges) for name, ranges in sizes.items()},
            _MAX_GENERATED_BYTES // count,
        )
        for step in np.linspace(0, 1, count).tolist()
    ]


def describe(requests: Sequence[Mapping[str, Array]], specs: Sequence[TensorSpec]) -> dict[str, str]:
    def extents(name: str) -> str:
        pairs = zip(requests[0][name].shape, requests[-1][name].shape, strict=True)
        return ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in pairs)

    return {spec.name: f"{spec.type}[{extents(spec.name)}]" for spec in specs if spec.name in requests[0]}


def _complete(
    given: Mapping[str, Array], specs: Sequence[TensorSpec], sizes: Mapping[str, Shape], max_bytes: int
) -> dict[str, Array]:
    """Generate the inputs that are missing. Named axes take their sizes from the other inputs."""
    names = [spec.name for spec in specs]
    axes = dict.fromkeys((axis for spec in specs for axis in spec.shape or () if isinstance(axis, str) and axis), 1)
    for name, size in sizes.items():
        if name in given or not (name in names or (name in axes and len(size) == 1)):
            choices = f"the inputs to generate are {[n for n in names if n not in given]}, and the axes {list(axes)}"
            raise InvalidArgument(f"--shape cannot set {name!r} to {list(size)}: {choices}")
    shapes = {**sizes, **{name: array.shape for name, array in given.items()}}
    for spec in specs:
        pairs = zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)
        axes |= {axis: extent for axis, extent in pairs if isinstance(axis, str) and axis}
    axes |= {name: size[0] for name, size in sizes.items() if name not in names}
    inputs = dict(given)
    for spec in specs:
        if spec.name in given:
            inputs[spec.name] = native(cast(given[spec.name], spec.type, f"input {spec.name!r}"))
        elif spec.name in shapes or not spec.optional:
            if spec.shape is None and spec.name not in shapes:
                raise InvalidArgument(f"input {spec.name!r} has no known rank; give a file for it, or its --shape")
            guess = tuple(axes.get(axis, 1) if isinstance(axis, str) else axis for axis in spec.shape or ())
            shape = spec.check_shape(shapes.get(spec.name, guess))
            if spec.type.nbytes([max(1, extent) for extent in shape]) > max_bytes:
                raise ResourceExhausted(f"input {spec.name!r} of shape {list(shape)} is too large to generate")
            inputs[spec.name] = generate(spec.type, shape)
    return inputs
