"""`engine="auto"`: a short trial that keeps the fastest engine whose outputs agree with the default engine's."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnservice.engines.catalogue import Format, candidates
from nnservice.engines.compiled import pack_source
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, WORTH_WIDENING, Node, Options, Run, Session, Slot, nowhere
from nnservice.engines.limits import translate
from nnservice.errors import Error, InvalidArgument
from nnservice.memory.sealed import SAMPLES, Files
from nnservice.model.signature import TensorSpec
from nnservice.numerics.compare import Tolerance, compare, is_float
from nnservice.numerics.elements import Array, ElementType, native
from nnservice.numerics.samples import generate

_TRIAL_SECONDS = 0.5  # for the timing of all engines together, and as long again on many threads
_WIDE_TURN = 0.06  # seconds; longer than the last engine's threads go on spinning
_SLOWEST_RUN = 3.0  # seconds; a first run is cancelled after this
_MIN_ROUNDS, _MAX_ROUNDS = 3, 200
_MARGIN = 0.97  # a challenger must win by more than noise
_LARGEST_GUESS = 1 << 28  # bytes of generated input
_FLOAT_ERROR = {2: 1e-2, 4: 1e-4, 8: 1e-10}  # by element size, as a share of the tensor's largest value
_QUANTIZED_STEPS = 3

Inputs = list[Array | None]


def open_fastest(files: Files, options: Options, open_with: Callable[[Options], Session]) -> Session:
    engines = [engine.name for engine in candidates(Format.of(files), options)]
    default = open_with(replace(options, engine=""))
    rivals = [name for name in engines[1:] if name not in ("reference", default.engine)]
    winner, story = _trial(default, rivals, files, options, open_with) if rivals else (default, "no other engine fits")
    winner.reason = "; ".join(filter(None, [f"auto: {story}", winner.reason]))
    return _Chosen(winner, files)


def _trial(
    default: Session, rivals: Sequence[str], files: Files, options: Options, open_with: Callable[[Options], Session]
) -> tuple[Session, str]:
    tries = [_samples(files, default.inputs, options)] if SAMPLES in files else _guesses(default.inputs)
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
    for name in rivals:
        try:
            rival = open_with(replace(options, engine=name))
            if _signature(rival) != _signature(default):
                raise Error("its inputs or outputs differ")
            run, actual = _first_run(rival, inputs)
            _check_agreement(default.outputs, actual, expected)
            runs[rival] = run
        except Error as error:
            notes.append(f"{name} is out: {error}"[:300])
    if len(runs) == 1:
        return default, "; ".join(notes)
    narrow = _time(runs, 0)
    wide = (
        _time(_widened(runs, inputs, options.width), _WIDE_TURN) if min(narrow.values()) > WORTH_WIDENING / 1e9 else {}
    )
    times = {session: min(seconds, wide.get(session, seconds)) for session, seconds in narrow.items()}
    winner = min(times, key=lambda session: times[session] * (_MARGIN if session is default else 1))
    figures = ", ".join(
        f"{session.engine} {seconds * 1e6:,.0f} µs"
        + (f" ({wide[session] * 1e6:,.0f} with {options.width} threads)" if session in wide else "")
        for session, seconds in narrow.items()
    )
    return winner, "; ".join([f"{figures} on {'the samples' if SAMPLES in files else 'generated inputs'}", *notes])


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
    timer = threading.Timer(_SLOWEST_RUN, run.cancel)
    timer.start()
    started = time.monotonic()
    try:
        results = [result.copy() for result in run()]
    except Error:
        if time.monotonic() - started < _SLOWEST_RUN:
            raise
    finally:
        timer.cancel()
        timer.join()
    if time.monotonic() - started >= _SLOWEST_RUN:
        raise Error(f"one execution takes over {_SLOWEST_RUN:g} s")
    return run, results


def _check_agreement(specs: Sequence[TensorSpec], actual: Sequence[Array], expected: Sequence[Array]) -> None:
    for spec, got, want in zip(specs, actual, expected, strict=True):
        tolerance = Tolerance(atol=_QUANTIZED_STEPS) if spec.scale else Tolerance()
        if is_float(want) and want.itemsize in _FLOAT_ERROR:
            sizes = np.abs(want).astype(np.float64)
            tolerance = Tolerance(atol=_FLOAT_ERROR[want.itemsize] * float(sizes[np.isfinite(sizes)].max(initial=0)))
        if not (outcome := compare(got, want, tolerance)):
            raise Error(f"output {spec.name!r} disagrees: {outcome.summary}")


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


def _samples(files: Files, specs: Sequence[TensorSpec], options: Options) -> Inputs:
    try:
        with np.load(files[SAMPLES].path, allow_pickle=False) as archive:
            if (size := sum(entry.file_size for entry in archive.zip.infolist())) > options.max_tensor_bytes:
                raise MemoryError(f"they unpack to {size} bytes, over the limit of {options.max_tensor_bytes}")
            given = dict(archive)
    except Exception as error:
        raise translate(error, InvalidArgument, "the samples are not a usable .npz file") from None
    if unknown := given.keys() - {spec.name for spec in specs}:
        raise InvalidArgument(f"the samples name {sorted(unknown)}, but the inputs are {[s.name for s in specs]}")
    return [_sample(spec, given.get(spec.name)) for spec in specs]


def _sample(spec: TensorSpec, array: Array | None) -> Array | None:
    if array is None:
        if spec.optional:
            return None
        raise InvalidArgument(f"the samples lack input {spec.name!r}")
    if array.dtype.kind == "V" and array.itemsize == spec.type.dtype.itemsize and spec.type is not ElementType.STRING:
        array = array.view(spec.type.dtype)  # .npy has no names for the types of ml_dtypes
    if not spec.admits(array.shape) or (array.dtype.kind in "SUV" and spec.type < ElementType.BFLOAT16) != (
        spec.type is ElementType.STRING
    ):
        raise InvalidArgument(f"the sample for {spec.name!r} is {array.dtype}{list(array.shape)}, but must be {spec}")
    return native(
        array.astype(str).astype(object) if spec.type is ElementType.STRING else array.astype(spec.type.dtype)
    )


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
        self.engine, self.reason = session.engine, session.reason
        self.inputs, self.outputs = session.inputs, session.outputs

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
