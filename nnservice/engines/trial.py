"""What the trials at prepare share: the caller's samples, runs with a time limit, and a test of agreement."""

import threading
import time
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nnservice.engines.interface import Run
from nnservice.engines.limits import translate
from nnservice.errors import Error, InvalidArgument
from nnservice.memory.sealed import SAMPLES, Files
from nnservice.model.signature import TensorSpec
from nnservice.numerics.compare import Tolerance, compare, is_float
from nnservice.numerics.elements import Array, ElementType, native

Inputs: TypeAlias = Sequence[Array | None]

_ROUNDING_NOISE = {2: 1e-2, 4: 1e-4, 8: 1e-10}  # by element size, as a fraction of the tensor's largest value


def run_within(run: Run, seconds: float) -> list[Array]:
    """Copies of the results. Inputs that we made up can send a model into an endless loop, hence the limit."""
    timer = threading.Timer(seconds, run.cancel)
    timer.start()
    started = time.monotonic()
    try:
        results = [result.copy() for result in run()]
    except Error:
        if time.monotonic() - started < seconds:
            raise
    finally:
        timer.cancel()
        timer.join()
    if time.monotonic() - started >= seconds:
        raise Error(f"one execution takes over {seconds:.2g} s")
    return results


def largest(array: Array) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(array.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def disagreement(
    specs: Sequence[TensorSpec], actual: Sequence[Array], expected: Sequence[Array], fraction: float = 0, steps: int = 0
) -> str:
    """The first difference beyond rounding noise, in words, or "" if there is none.

    Floats may also differ by `fraction` of their tensor's largest value, and quantised outputs by `steps`.
    """
    for spec, got, want in zip(specs, actual, expected, strict=True):
        tolerance = Tolerance(atol=steps) if spec.scale else Tolerance()
        if is_float(want) and want.itemsize in _ROUNDING_NOISE:
            tolerance = Tolerance(atol=max(fraction, _ROUNDING_NOISE[want.itemsize]) * largest(want))
        if not (outcome := compare(got, want, tolerance)):
            return f"output {spec.name!r} disagrees: {outcome.summary}"
    return ""


def load_samples(files: Files, specs: Sequence[TensorSpec], max_bytes: int) -> Inputs | None:
    """The inputs that the caller gave as `samples`, if any."""
    if SAMPLES not in files:
        return None
    try:
        with np.load(files[SAMPLES].path, allow_pickle=False) as archive:
            if (size := sum(entry.file_size for entry in archive.zip.infolist())) > max_bytes:
                raise MemoryError(f"they unpack to {size} bytes, over the limit of {max_bytes}")
            given = dict(archive)
    except Exception as error:
        raise translate(error, InvalidArgument, "the samples are not a usable .npz file") from None
    names = [next((name for name in (spec.name, *spec.aliases) if name in given), spec.name) for spec in specs]
    if unknown := given.keys() - set(names):
        raise InvalidArgument(f"the samples name {sorted(unknown)}, but the inputs are {[s.name for s in specs]}")
    return [_sample(spec, given.get(name)) for spec, name in zip(specs, names, strict=True)]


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
