"""Finding the cases that `verify` runs, and judging each."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nnservice.cli.verify_paths import Prepare, Routes
from nnservice.client import PreparedModel
from nnservice.errors import Error, InvalidArgument, MissedDeadline, OutputInsufficientSize, Unavailable, WorkerLost
from nnservice.model import Model, conformance
from nnservice.model.cases import SUFFIXES, Case, Line, read_lines
from nnservice.model.signature import TensorSpec
from nnservice.numerics import tensorfile
from nnservice.numerics.compare import Tolerance, compare, is_float
from nnservice.numerics.elements import Array

VARIATIONS: dict[str, Callable[[Case], Case | None]] = {
    "original": lambda case: case,
    "dynamic": conformance.dynamic_outputs,
    "insufficient": conformance.insufficient_buffer,
    "signed": conformance.signed_coupling,
}

_ONNX_MODEL, _ONNX_DATA = "model.onnx", "test_data_set_*"
_ONNX_TOLERANCE = {"rtol": 1e-3, "atol": 1e-7}  # of ONNX's own test runner; a folder's data.json overrides it
_ENDLESS_LOOP_TIMEOUT = 0.001


class Result(NamedTuple):
    name: str
    source: str
    variation: str = ""
    path: str = ""
    fault: str = ""
    """Empty for a pass."""

    def __str__(self) -> str:
        how = f" [{self.variation}, {self.path}]" if self.path else ""
        return f"{self.name}{how}: {self.fault}"


Item: TypeAlias = Line | Path | Result
"""An NNAPI case, an ONNX test folder, or the failure to read a file."""
_Judge: TypeAlias = Callable[[str, PreparedModel], str]


def find(roots: Sequence[Path]) -> list[Path]:
    """Case files and ONNX test folders, each once."""
    found: list[Path] = []
    for root in roots:
        if not root.exists():
            raise InvalidArgument(f"{root} does not exist")
        if not root.is_dir():
            found.append(root.parent if root.name == _ONNX_MODEL else root)
            continue
        for folder, folders, names in os.walk(root, onerror=_refuse):
            folders.sort()
            found += [Path(folder, name) for name in sorted(names) if name.endswith(SUFFIXES)]
            if _ONNX_MODEL in names and any(Path(folder).glob(_ONNX_DATA)):
                found.append(Path(folder))
    return list({path.resolve(): path for path in found}.values())


def _refuse(error: OSError) -> None:
    raise InvalidArgument(f"{error.filename} cannot be searched: {error.strerror}")


def items(sources: Sequence[Path]) -> Iterator[Item]:
    for source in sources:
        try:
            yield from [source] if source.is_dir() else read_lines(source)
        except Error as error:
            yield Result(source.name, str(source), fault=str(error))


@dataclass(frozen=True)
class Checker:
    routes: Routes
    pattern: re.Pattern[str]
    variations: Sequence[str]

    def __call__(self, item: Item) -> list[Result]:
        """One result for each variation that applies, on each path."""
        if isinstance(item, Result):
            return [item]
        with self.routes.preparing() as prepare:
            return list(self._nnapi(prepare, item) if isinstance(item, Line) else self._onnx(prepare, item))

    def _nnapi(self, prepare: Prepare, line: Line) -> Iterator[Result]:
        source = f"{line.path}:{line.number}"
        try:
            original = line.parse()
        except Error as error:
            yield Result(line.path.name, source, fault=str(error))
            return
        for variation in self.variations if self.pattern.search(original.name) else ():
            if case := VARIATIONS[variation](original):
                judge = partial(self._judge_short if variation == "insufficient" else self._judge, case)
                for path in self.routes.paths:
                    outcome = self._attempt(prepare, path, case.model, judge)
                    yield Result(case.name, source, variation, path, _verdict(case, outcome))

    def _onnx(self, prepare: Prepare, folder: Path) -> Iterator[Result]:
        name = folder.resolve().name
        if "original" in self.variations and self.pattern.search(name):
            for path in self.routes.paths:
                outcome = self._attempt(prepare, path, folder / _ONNX_MODEL, partial(self._judge_onnx, folder))
                yield Result(name, str(folder), "original", path, _describe(outcome))

    def _attempt(self, prepare: Prepare, path: str, source: Model | Path, judge: _Judge) -> str | Error:
        try:
            return judge(path, prepare(path, source))
        except Unavailable:
            raise  # no later case could do better
        except Error as error:
            return error

    def _judge(self, case: Case, path: str, model: PreparedModel) -> str:
        timeout = _ENDLESS_LOOP_TIMEOUT if conformance.never_ends(case) else None
        outputs = self.routes.execute(path, model, case.inputs, case.expected, loop_timeout=timeout)
        return "it ran, but was expected to fail" if case.expect_failure else conformance.fault(case, outputs)

    def _judge_short(self, case: Case, path: str, model: PreparedModel) -> str:
        try:
            self.routes.execute(path, model, case.inputs, case.expected, short=True)
        except OutputInsufficientSize as error:
            shapes = {spec.name: array.shape for spec, array in zip(model.outputs, case.expected, strict=True)}
            found, wanted = (error.short, error.shapes), ((model.outputs[0].name,), shapes)
            return "" if found == wanted else f"the short outputs and the shapes are {found}, expected {wanted}"
        return "it ran, though the buffer of output 0 was a byte short"

    def _judge_onnx(self, folder: Path, path: str, model: PreparedModel) -> str:
        tolerance, data_sets = _onnx_tolerance(folder), sorted(folder.glob(_ONNX_DATA))
        for data in data_sets:
            inputs, given = _onnx_tensors(data, "input", model.inputs), _onnx_tensors(data, "output", model.outputs)
            expected = [array for array in given if array is not None]
            if len(expected) != len(model.outputs):
                return f"{data.name} has {len(expected)} outputs, but the model has {len(model.outputs)}"
            outputs = self.routes.execute(path, model, inputs, expected)
            for spec, actual, wanted in zip(model.outputs, outputs, expected, strict=True):
                if actual.dtype != wanted.dtype:
                    return f"{data.name}, output {spec.name!r}: the type is {actual.dtype}, expected {wanted.dtype}"
                if not (comparison := compare(actual, wanted, tolerance if is_float(wanted) else None)):
                    return f"{data.name}, output {spec.name!r}: {comparison.summary}"
        return "" if data_sets else f"there is no {_ONNX_DATA} folder"


def _verdict(case: Case, outcome: str | Error) -> str:
    if conformance.never_ends(case):
        return "" if isinstance(outcome, MissedDeadline) else f"{_describe(outcome)}; expected MissedDeadline"
    # A crash is not a refusal.
    refused = isinstance(outcome, Error) and not isinstance(outcome, WorkerLost)
    return "" if case.expect_failure and refused else _describe(outcome)


def _describe(outcome: str | Error) -> str:
    return outcome if isinstance(outcome, str) else f"{type(outcome).__name__}: {outcome}"


def _onnx_tolerance(folder: Path) -> Tolerance:
    file = folder / "data.json"
    try:
        given = {**_ONNX_TOLERANCE, **(json.loads(file.read_bytes()) if file.exists() else {})}
        return Tolerance(atol=float(given["atol"]), rtol=float(given["rtol"]))
    except (OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"{file} is not a JSON object with numbers for atol and rtol: {error}") from None


def _onnx_tensors(data: Path, side: str, specs: Sequence[TensorSpec]) -> list[Array | None]:
    """By the names stored in the files if those are the model's; else in order, skipping inputs that have defaults."""
    found: list[tuple[str, Array]] = []
    while (file := data / f"{side}_{len(found)}.pb").exists():
        found += tensorfile.load(file).items()
    if len(found) > len(specs):
        raise InvalidArgument(f"{data.name} has {len(found)} {side}s, but the model has {len(specs)}")
    named = dict(found)
    if len(named) != len(found) or not named.keys() <= {spec.name for spec in specs}:
        takers = (spec for spec in specs if len(found) == len(specs) or not spec.optional)
        named = {spec.name: array for spec, (_, array) in zip(takers, found, strict=False)}
    return [named.get(spec.name) for spec in specs]
