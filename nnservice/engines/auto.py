"""`engine="auto"`: a short trial that keeps the fastest engine whose outputs agree with the default engine's."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnservice.engines.catalogue import Format, candidates
from nnservice.engines.compiled import pack_source
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, WORTH_WIDENING, Node, Options, Run, Session, Slot, nowhere
from nnservice.engines.trial import Inputs, disagreement, largest, load_samples, run_within
from nnservice.errors import Error, InvalidArgument
from nnservice.memory.sealed import SAMPLES, Files
from nnservice.model.signature import TensorSpec
from nnservice.numerics.compare import compare, is_float
from nnservice.numerics.elements import Array, ElementType
from nnservice.numerics.samples import generate

_TRIAL_SECONDS = 0.5  # for the timing of all engines together, and as long again on many threads
_WIDE_TURN = 0.06  # seconds; longer than the last engine's threads go on spinning
_SLOWEST_RUN = 3.0  # seconds; a first run is cancelled after this
_MIN_ROUNDS, _MAX_ROUNDS = 3, 200
_MARGIN = 0.97  # a challenger must win by more than noise
_LARGEST_GUESS = 1 << 28  # bytes of generated input
_QUANTIZED_STEPS = 3
_BF16 = "bf16"


def open_fastest(files: Files, options: Options, open_with: Callable[[Options], Session]) -> Session:
    if not 0 <= options.tolerance < 1:
        raise InvalidArgument(f"tolerance is {options.tolerance:g}, but must be a fraction below 1, such as 0.01")
    if options.tolerance and SAMPLES not in files:
        raise InvalidArgument("tolerance needs real inputs as samples: made-up ones say nothing about the error")
    engines = candidates(Format.of(files), options)
    default = open_with(replace(options, engine=""))
    rivals = [replace(options, engine=e.name) for e in engines[1:] if e.name not in ("reference", default.engine)]
    notes = []
    if options.tolerance and not options.precision:
        inexact = [replace(options, engine=e.name, precision=_BF16) for e in engines if _BF16 in e.precisions]
        rivals += inexact
        notes += [] if inexact else [f"{_BF16} needs the openvino engine"]
    winner, story = _trial(default, rivals, files, options, open_with) if rivals else (default, "no other engine fits")
    winner.reason = "; ".join(filter(None, [f"auto: {story}", *notes, winner.reason]))
    return _Chosen(winner, files)


def _trial(
    default: Session, rivals: Sequence[Options], files: Files, options: Options, open_with: Callable[[Options], Session]
) -> tuple[Session, str]:
    samples = load_samples(files, default.inputs, options.max_tensor_bytes)
    tries = [samples] if samples is not None else _guesses(default.inputs)
    failure = "they would be too large"
    for inputs in tries:
        try:
            run, expected = _first_run(default, inputs)
            break
        except Error as error:
            if SAMPLES in files and isinstance(error, InvalidArgument):
                raise InvalidArgument(f"the samples for engine='auto' do not run: {error}") from None
            failure = str(error)
    else:
        return default, f"kept the default, since the trial's inputs did not run ({failure}); give samples"

    runs, notes = {default: run}, []
    for choice in rivals:
        try:
            rival = open_with(choice)
            if _signature(rival) != _signature(default):
                raise Error("its inputs or outputs differ")
            run, actual = _first_run(rival, inputs)
            allowed = options.tolerance if choice.precision else 0
            if allowed:
                percent = 100 * _relative_error(actual, expected)
                notes.append(f"{_label(choice)} is off by {percent:.2g}% of the largest output")
            if difference := disagreement(default.outputs, actual, expected, allowed, _QUANTIZED_STEPS):
                raise Error(difference)
            runs[rival] = run
        except Error as error:
            notes.append(f"{_label(choice)} is out: {error}"[:300])
    if len(runs) == 1:
        return default, "; ".join(notes)
    narrow = _time(runs, 0)
    wide = (
        _time(_widened(runs, inputs, options.width), _WIDE_TURN) if min(narrow.values()) > WORTH_WIDENING / 1e9 else {}
    )
    times = {session: min(seconds, wide.get(session, seconds)) for session, seconds in narrow.items()}
    # The default wins a tie, and an exact engine wins one against bfloat16.
    winner = min(times, key=lambda each: times[each] * _MARGIN ** ((each is default) + (not each.precision)))
    figures = ", ".join(
        f"{_label(session)} {seconds * 1e6:,.0f} µs"
        + (f" ({wide[session] * 1e6:,.0f} with {options.width} threads)" if session in wide else "")
        for session, seconds in narrow.items()
    )
    return winner, "; ".join([f"{figures} on {'the samples' if SAMPLES in files else 'generated inputs'}", *notes])


def _label(choice: Session | Options) -> str:
    return f"{choice.engine} in {choice.precision}" if choice.precision else choice.engine


def _widened(sessions: Iterable[Session], inputs: Inputs, width: int) -> dict[Session, Run]:
    """A run of each one's twin. Engines gain unequally from threads, and the worker uses them while cores are idle."""
    runs = {}
    for session in sessions if width > 1 else ():
        with contextlib.suppress(Error, MemoryError):
            if twin := session.with_threads(width):
                runs[session] = _first_run(twin, inputs)[0]
    return runs


def _signature(session: Session) -> list[tuple[str, ElementType]]:
    return [(spec.name, spec.type) for spec in (*session.inputs, *session.outputs)]


def _first_run(session: Session, inputs: Inputs) -> tuple[Run, list[Array]]:
    """A run that works in place, as a worker's would, and its results."""

    def slot(spec: TensorSpec) -> Slot:
        return nowhere if spec.type is ElementType.STRING else lambda shape: np.empty(shape, spec.type.dtype)

    run = session.bind(inputs, [slot(spec) for spec in session.outputs])
    return run, run_within(run, _SLOWEST_RUN)


def _relative_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference in any float output, as a fraction of that output's largest value."""
    pairs = [
        (got, want) for got, want in zip(actual, expected, strict=True) if is_float(want) and got.shape == want.shape
    ]
    return max((compare(got, want).max_error / (largest(want) or 1) for got, want in pairs), default=0)


def _time(runs: dict[Session, Run], turn: float) -> dict[Session, float]:
    """Taking turns and keeping each one's best makes the result hold on a busy machine."""
    best, end = dict.fromkeys(runs, math.inf), time.perf_counter() + _TRIAL_SECONDS
    for done in range(_MAX_ROUNDS):
        if time.perf_counter() > end + (0 if done >= _MIN_ROUNDS else 2 * _SLOWEST_RUN):
            break
        for session, run in runs.items():
            count, turn_ends = 0, time.perf_counter() + turn
            while (started := time.perf_counter()) < turn_ends or count < 2:  # the first refills the CPU's caches
                run()
                count, best[session] = count + 1, min(best[session], time.perf_counter() - started)
    return best


def _guesses(specs: Sequence[TensorSpec]) -> list[Inputs]:
    """A batch of one with 32 along other open axes; then the least that any model should take."""
    guesses: list[Inputs] = []
    for extent, integer in ((32, 1), (1, 0)):
        shapes = [
            tuple(n if isinstance(n, int) else extent if axis else 1 for axis, n in enumerate(spec.shape or ()))
            for spec in specs
        ]
        if sum(spec.type.nbytes(shape) for spec, shape in zip(specs, shapes, strict=True)) <= _LARGEST_GUESS:
            guesses.append([generate(spec.type, shape, integer) for spec, shape in zip(specs, shapes, strict=True)])
    return guesses


class _Chosen(Session):
    """The winner. Its export keeps the choice, even where the engine has no compiled form."""

    def __init__(self, session: Session, source: Files) -> None:
        self._session, self._source = session, source
        self.engine, self.reason, self.precision = session.engine, session.reason, session.precision
        self.warnings, self.metadata = session.warnings, session.metadata
        self.variables, self.hidden_state = session.variables, session.hidden_state
        self.inputs, self.outputs = session.inputs, session.outputs
        self.variables, self.hidden_state = session.variables, session.hidden_state

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return self._session.bind(inputs, outputs, loop_timeout)

    def with_threads(self, threads: int) -> Session | None:
        return self._session.with_threads(threads)

    def export(self) -> Files | None:
        return self._session.export() or pack_source(self, self._source)

    def optimized(self) -> list[Node]:
        return self._session.optimized()

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        return self._session.profile(inputs, runs)
