"""The ways in which `verify` gets tensors to a model and back."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Self, TypeAlias

from nnservice.client import Client, Pool, PreparedModel, Region
from nnservice.errors import InvalidArgument
from nnservice.model import Model
from nnservice.numerics.elements import Array, ElementType, encode

PATHS = ("burst", "ashmem", "mmap_fd", "inline")

Prepare: TypeAlias = Callable[[str, Model | Path], PreparedModel]
"""Gives the model, prepared for a path."""

_ALIGNMENT = 64
_FILE_OFFSET = 4096 + _ALIGNMENT  # a pool need not start on a page
_STALE = b"\xa5"  # so that an output that was never written does not pass for zeros


class Routes:
    """The chosen paths, each with the client that takes it."""

    def __init__(self, client: Client, paths: Sequence[str] | None, engine: str) -> None:
        self.paths = paths or ["burst" if client.shared_memory else "inline"]
        if not client.shared_memory and set(self.paths) != {"inline"}:
            raise InvalidArgument(f"{client.target} shares no memory with this process, so the only path is inline")
        self._engine, self._shared = engine or None, client
        self._inline = Client(client.target, shared_memory=False, **client.security)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._inline.close()

    def _client(self, path: str) -> Client:
        return self._inline if path == "inline" else self._shared

    @contextmanager
    def preparing(self) -> Iterator[Prepare]:
        """Models are held until the block ends, so that the paths and variations of a case share workers."""
        with ExitStack() as stack:

            @functools.cache
            def prepare(client: Client, source: Model | Path) -> PreparedModel:
                return stack.enter_context(client.prepare(source, engine=self._engine))

            yield lambda path, source: prepare(self._client(path), source)

    def execute(
        self,
        path: str,
        model: PreparedModel,
        inputs: Sequence[Array | None],
        expected: Sequence[Array],
        *,
        short: bool = False,
        loop_timeout: float | None = None,
    ) -> list[Array]:
        """Where outputs need buffers, each is just large enough for `expected`; if `short`, the first is not."""
        if path in ("burst", "inline") and not short:
            return list(model.run(inputs, loop_timeout=loop_timeout).values())
        lengths = [encode(array).nbytes for array in expected]
        room = [max(length, 1) - (short and not position) for position, length in enumerate(lengths)]
        with ExitStack() as stack:
            places = self._regions(stack, path, [0 if array is None else array.nbytes for array in inputs])
            placed = [_place(place, array) for place, array in zip(places, inputs, strict=True)]
            outputs = self._regions(stack, path, room)
            if path in ("burst", "inline"):
                return [array.copy() for array in model.run(placed, outputs=outputs).values()]
            shapes = model.execute(placed, outputs, loop_timeout=loop_timeout).shapes
            parts = zip(outputs, model.outputs, lengths, strict=True)
            return [region.read(spec.type, shapes[spec.name], length).copy() for region, spec, length in parts]

    def _regions(self, stack: ExitStack, path: str, lengths: Sequence[int]) -> list[Region]:
        *offsets, size = accumulate((length + -length % _ALIGNMENT for length in lengths), initial=0)
        pool = stack.enter_context(self._pool(path, size or 1))
        pool.memory[:] = _STALE * pool.size
        return [pool.region(offset, length) for offset, length in zip(offsets, lengths, strict=True)]

    def _pool(self, path: str, size: int) -> Pool:
        if path != "mmap_fd":
            return self._client(path).create_pool(size)
        with tempfile.TemporaryFile() as file:
            file.truncate(_FILE_OFFSET + size)
            return self._shared.map_pool(file, size, _FILE_OFFSET)


def _place(region: Region, array: Array | None) -> Region | Array | None:
    """Strings have no fixed size, and travel with the request."""
    if array is None or ElementType.of(array.dtype) is ElementType.STRING:
        return array
    tensor = region.pool.tensor(region.offset, array.shape, array.dtype)
    tensor.array[...] = array
    return tensor
