"""Finding the batch axis of each tensor, and showing that a row's answer does not depend on its neighbours."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from onnx import ModelProto

from nnservice.engines.interface import Session
from nnservice.engines.trial import Inputs
from nnservice.errors import Error
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array
from nnservice.worker.batching.examples import CannotBatch, Examples
from nnservice.worker.batching.graph import find_interaction
from nnservice.worker.batching.layout import OTHER, ROWS, BatchLayout, Extents, TensorLayout

_MAX_CANDIDATES = 12
_LARGE_BATCH_SECONDS = 0.25
_LARGE_BATCH_BYTES = 1 << 26
_LARGE_BATCH_ROWS = 1024

Differ: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], str]
"""How two sets of outputs differ beyond noise, or ""."""


def establish_rows(
    session: Session, proto: ModelProto | None, samples: Inputs | None, max_rows: int, differ: Differ
) -> tuple[BatchLayout, Examples]:
    """The first choice of axes that passes. If none does, CannotBatch has the reason against the likeliest."""
    specs = _with_ranks(session.inputs, samples)
    reasons = []
    for axes in itertools.islice(_candidates(specs), _MAX_CANDIDATES):
        try:
            examples = Examples(session, specs, axes, samples)
            names = [spec.name for spec in specs]
            if proto and (reason := find_interaction(proto, examples.layout, examples.row, names, max_rows)):
                raise CannotBatch(reason)
            return _trial(session, examples, max_rows, differ), examples
        except CannotBatch as reason:
            reasons.append(str(reason))
        except (Error, MemoryError) as error:
            reasons.append(f"a batch does not run ({error})")
    raise CannotBatch(reasons[0] if reasons else "no input has a free axis")


def _with_ranks(specs: Sequence[TensorSpec], samples: Inputs | None) -> list[TensorSpec]:
    """The inputs as the trial will give them. One that it leaves out has no axes."""
    ranked = []
    if not samples and all(spec.optional for spec in specs):  # as an NNAPI graph's are
        specs = [replace(spec, optional=False) for spec in specs]
    for index, spec in enumerate(specs):
        sample = samples[index] if samples else None
        if sample is None and spec.optional:
            spec = replace(spec, shape=())
        elif spec.shape is None:
            if sample is None:
                raise CannotBatch(f"the rank of input {spec.name!r} is unknown; give samples")
            spec = replace(spec, shape=("",) * sample.ndim)
        ranked.append(spec)
    return ranked


def _candidates(specs: Sequence[TensorSpec]) -> Iterator[tuple[int | None, ...]]:
    """Choices of a batch axis, or none, for each input: the likeliest first."""
    free = [{axis: name for axis, name in enumerate(spec.shape or ()) if isinstance(name, str)} for spec in specs]
    uses = Counter(name for axes in free for name in axes.values() if name)
    # Some exporters give every axis a name of its own, so a name says something only if it is used again.
    linked = {name for name, count in uses.items() if count > 1}
    stated = [name for name in uses if "batch" in name.lower()]
    leading = sorted((axis, index, name) for index, axes in enumerate(free) for axis, name in axes.items())
    for chosen in stated[:1] or dict.fromkeys(name if name in linked else "" for _, _, name in leading):
        options: list[list[int | None]] = []
        for axes in free:
            named = [axis for axis, name in axes.items() if name and (name == chosen or name in stated)]
            unlinked = [axis for axis, name in axes.items() if name not in linked]
            options.append([named[0]] if named else [*unlinked, None])
        yield from (axes for axes in itertools.product(*options) if set(axes) != {None})


def _trial(session: Session, examples: Examples, max_rows: int, differ: Differ) -> BatchLayout:
    requests = [examples.request(rows) for rows in (1, 2, 1, 3)]
    alone = [examples.run(request, 3) for request in requests]
    outputs = zip(session.outputs, alone[0], alone[1], strict=True)
    layout = replace(examples.layout, outputs=tuple(_output_layout(*each) for each in outputs))

    def check(results: Sequence[Sequence[Array]], expected: Sequence[Sequence[Array]], beside: str) -> None:
        for got, want in zip(results, expected, strict=True):
            if difference := differ(got, want):
                raise CannotBatch(f"a request's answer changes beside {beside}: {difference}")

    check(run_joined(examples, layout, requests), alone, "other requests")
    varies = bool(differ(alone[0], alone[2]))
    for extreme in examples.extremes():
        try:
            before, middle, _ = run_joined(examples, layout, [extreme, requests[0], extreme])
        except (Error, MemoryError):
            continue  # in service, such a batch is run again one request at a time
        check([middle], alone[:1], "one with extreme values")
        varies = varies or bool(differ(before, middle))
    if not varies:
        raise CannotBatch("every input of the trial gave the same answer, so a mix-up would not show; give samples")

    size = sum(array.nbytes for array in (*requests[0], *alone[0]) if array is not None)
    rows = min(max_rows, _LARGE_BATCH_ROWS, _LARGE_BATCH_BYTES // (size + 1), _LARGE_BATCH_SECONDS // examples.seconds)
    if rows > len(requests):
        results = run_joined(examples, layout, [requests[0], examples.request(int(rows) - 2), requests[2]])
        check(results[::2], alone[::2], "many others")
    return layout


def _output_layout(spec: TensorSpec, one: Array, two: Array) -> TensorLayout:
    """From an output's shapes for one row and for two, so that no other axis can be taken for the batch by chance."""
    pairs = list(zip(one.shape, two.shape, strict=False))
    if one.ndim != two.ndim or [pair for pair in pairs if pair[0] != pair[1]] not in ([], [(1, 2)]):
        raise CannotBatch(
            f"output {spec.name!r} has no batch axis: it is {list(one.shape)} for one row and {list(two.shape)} for two"
        )
    return TensorLayout(tuple(OTHER if few == many else ROWS for few, many in pairs))


def run_joined(
    examples: Examples, layout: BatchLayout, requests: Sequence[Inputs], scale: float = 1
) -> list[tuple[Array, ...]]:
    """Each request's answer from one batch, made as it will be in service."""
    extents: list[Extents] = list(filter(None, map(layout.measure, requests)))
    results = examples.run(layout.join(requests, extents), scale * sum(each.rows for each in extents))
    return layout.split(results, extents)
