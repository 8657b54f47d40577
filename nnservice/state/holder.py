"""One stream's state between steps. It does no I/O, and the worker knows nothing of it.

To the worker, state is ordinary inputs and outputs. A step never writes the state that it reads, and counts only once
its holder commits it. So a step that fails changes nothing, and one that a crash interrupts can be repeated.

Small state is copied through staging memory like any other tensor. All streams then send the worker the same message,
which it has already checked and bound. Large state is bound in place, in two halves of the arena that change roles.
"""

import math
import sys
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nnservice.channel.wire import OMITTED, Argument
from nnservice.memory.pool import ALIGNMENT
from nnservice.numerics.elements import Array, Bytes, encode
from nnservice.state.arena import Arena, Extent, NeedsMemory
from nnservice.state.pairs import ABSENT, Form, StatePairs

LARGEST_COPIED = 64 << 10

Data: TypeAlias = Sequence[Bytes | Array]
"""The value of each tensor of a state, in the form in which its owner stages inputs."""


class _Half(NamedTuple):
    extent: Extent
    places: tuple[Argument, ...]
    """Each tensor's place as an output, with all the room that it has."""
    size: int

    def memory(self, position: int, length: int) -> memoryview:
        start = self.places[position].offset
        return self.extent.mapping.memory[start : start + length]


class Snapshot(NamedTuple):
    """It has either `data` or a `half`."""

    form: Form
    data: Data = ()
    half: _Half | None = None


class State:
    """For one step at a time: `begin`, execute with `inputs` and `outputs`, and `commit` if that succeeds."""

    __slots__ = ("_arena", "_before", "_pairs", "_spare", "_writes_in_place", "allowance", "now", "steady")

    def __init__(self, pairs: StatePairs, arena: Arena) -> None:
        self._pairs, self._arena = pairs, arena
        self.now = Snapshot(())
        self._before: Snapshot | None = None
        self._spare: _Half | None = None
        self._writes_in_place = False
        self.steady = all(spec.fixed_shape is not None for spec in pairs.specs)
        """Whether its shapes seem to stay as they are."""
        self.allowance = 0
        """The bytes that its owner has counted against the limits. It asks before it takes more."""

    @property
    def size(self) -> int:
        """The allowance that it needs now."""
        return _weight(self.now) + (self._spare.size if self._spare else 0)

    def begin(self, staged: bool = False) -> Hashable:
        """A key that is equal for steps with equal `inputs` and `outputs`. Raises NeedsMemory.

        With `staged`, the new state comes back like any other output, for a caller that wants it as well.
        """
        form, _, half = self.now
        self._before, self._writes_in_place = None, half is not None and not staged
        if half is None:
            if self._spare:
                self._drop_spare()
            return form
        return form, half.places, self._spare_for(form).places if self._writes_in_place else None

    def inputs(self) -> list[Argument]:
        form, _, half = self.now
        places = half.places if half else [Argument(spec.type) for spec in self._pairs.specs]
        return [
            Argument(at.type, *each, OMITTED if each == ABSENT else at.pool, at.offset)
            for at, each in zip(places, form, strict=True)
        ]

    @property
    def largest_plan(self) -> float:
        """The most staging memory with which this step's plan is worth keeping.

        A plan for state in place serves only this stream, and only for as long as the shapes stay the same.
        """
        return math.inf if self.now.half is None else LARGEST_COPIED if self.steady else -1

    def outputs(self) -> Sequence[Argument]:
        if self._writes_in_place and self._spare:
            return self._spare.places
        return [Argument(spec.type) for spec in self._pairs.specs]

    def commit(self, form: Form, data: Data | None) -> None:
        """Take the new state: `data` to keep, or None if the step wrote it in place. Raises NeedsMemory."""
        now = self.now
        if steady := form == now.form:
            if data is not None and now.half is None:
                self._before, self.now, self.steady = now, Snapshot(form, data), True
                return
        else:
            self._pairs.check(form)
        self.steady = steady
        self._advance(Snapshot(form, (), self._spare) if data is None else self._stored(form, data))

    def undo(self) -> bool:
        """Go back to before the last `commit`, if nothing has begun since."""
        if before := self._before:
            self.now, self._spare, self._before = before, self.now.half, None
        return before is not None

    def load(self, form: Form, data: Data) -> None:
        """Replace the state, with no way back. Raises NeedsMemory."""
        self._advance(self._stored(form, data))
        self._drop_spare()

    def read(self) -> Data:
        """Views of large state, which are valid until it next changes."""
        form, data, half = self.now
        if half is None:
            return data
        views = [half.memory(position, length) for position, (_, length) in enumerate(form)]
        return views if size_of(form) > LARGEST_COPIED else list(map(bytes, views))  # since `load` keeps small data

    def free(self) -> None:
        """Call it only when no worker can write it any more."""
        self._drop_spare()
        self._advance(Snapshot(()))
        self._drop_spare()

    def _advance(self, new: Snapshot) -> None:
        self._before, self._spare, self.now = self.now, self.now.half, new

    def _stored(self, form: Form, data: Data) -> Snapshot:
        self._before = None
        if size_of(form) <= LARGEST_COPIED:
            self._drop_spare()
            self._require(_weight(new := Snapshot(form, data)) + (self.now.half.size if self.now.half else 0))
            return new
        half = self._spare_for(form)
        for position, ((_, length), value) in enumerate(zip(form, data, strict=True)):
            source = encode(value, sys.byteorder) if isinstance(value, np.ndarray) else value
            np.copyto(np.frombuffer(half.memory(position, length), np.uint8), np.frombuffer(source, np.uint8))
        return Snapshot(form, (), half)

    def _spare_for(self, form: Form) -> _Half:
        """State that changes shape gets half as much room again, and moves when less than a sixteenth is left."""
        least, wanted = (1, 1) if self.steady else (17 / 16, 3 / 2)
        spare = self._spare
        if (
            spare
            and all(place.length >= least * length for place, (_, length) in zip(spare.places, form, strict=True))
            and spare.size <= 4 * size_of(form) + LARGEST_COPIED
        ):
            return spare
        self._drop_spare()
        rooms = [-(-max(1, round(wanted * length)) // ALIGNMENT) * ALIGNMENT for _, length in form]
        self._require(self.size + sum(rooms))
        extent, places = self._arena.take(sum(rooms)), list[Argument]()
        offset = extent.offset
        for spec, room in zip(self._pairs.specs, rooms, strict=True):
            places.append(Argument(spec.type, (), room, extent.pool, offset, spills=True))
            offset += room
        self._spare = spare = _Half(extent, tuple(places), sum(rooms))
        return spare

    def _drop_spare(self) -> None:
        spare, self._spare, self._before = self._spare, None, None
        if spare:
            self._arena.give_back(spare.extent)

    def _require(self, size: int) -> None:
        if size > self.allowance:
            raise NeedsMemory(allowance=size)


def size_of(form: Form) -> int:
    return sum([length for _, length in form])


def _weight(snapshot: Snapshot) -> int:
    """Small state counts twice, for the copy that `undo` needs, and in powers of two, so that it seldom asks."""
    return snapshot.half.size if snapshot.half else 2 << max(0, size_of(snapshot.form) - 1).bit_length()
