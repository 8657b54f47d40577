"""Case files: one JSON object a line, each a model with its inputs and expected outputs."""

import bz2
import gzip
import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from nnservice.errors import InvalidArgument, InvalidModel, ResourceExhausted
from nnservice.model.case_json import field, tensor, within
from nnservice.model.graph import Model
from nnservice.numerics.elements import Array

MAX_LINE_BYTES = 1 << 30

_OPENERS: dict[str, Callable[..., Any]] = {".xz": lzma.open, ".gz": gzip.open, ".bz2": bz2.open}
SUFFIXES = (".jsonl", *(f".jsonl{suffix}" for suffix in _OPENERS))


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    inputs: tuple[Array | None, ...]
    """None is left out of the request."""
    expected: tuple[Array, ...]
    ignored: frozenset[int] = frozenset()
    """The positions of outputs whose values do not matter."""
    expect_failure: bool = False
    multinomial_tolerance: float = 0.0

    @staticmethod
    def of(case: Mapping[str, Any]) -> "Case":
        """From one parsed line."""
        model = Model.from_case(case)
        if not model.subgraphs:
            raise InvalidModel("'subgraphs' is empty, but must start with the main graph")
        operands = case["subgraphs"][0]["operands"]
        with within("subgraphs[0]"):
            inputs = [tensor(operands, model.main, index, is_input=True) for index in model.main.inputs]
            expected = [tensor(operands, model.main, index, is_input=False) for index in model.main.outputs]
        return Case(
            field(case, "name", str),
            model,
            tuple(array if array.size else None for array in inputs),
            tuple(expected),
            frozenset(n for n, index in enumerate(model.main.outputs) if operands[index].get("is_ignored")),
            field(case, "expect_failure", bool, False),
            field(case, "multinomial_tolerance", float, 0.0),
        )


class Line(NamedTuple):
    """A case that is not parsed yet."""

    path: Path
    number: int
    text: bytes

    def parse(self) -> Case:
        with within(f"{self.path}, line {self.number}"):
            try:
                case = json.loads(self.text)
            except (ValueError, RecursionError) as error:
                raise InvalidModel(f"is not JSON: {error}") from None
            return Case.of(case)


def read_lines(path: Path) -> Iterator[Line]:
    """A plain file, or one compressed as its suffix says."""
    number = 1
    try:
        stream: IO[bytes]
        with _OPENERS.get(path.suffix, open)(path, "rb") as stream:
            while text := stream.readline(MAX_LINE_BYTES + 1):
                if len(text) > MAX_LINE_BYTES:
                    raise ResourceExhausted(f"{path}, line {number}: is longer than {MAX_LINE_BYTES} bytes, the limit")
                if not text.isspace():
                    yield Line(path, number, text)
                number += 1
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidArgument(f"{path}, line {number}: cannot be read: {reason}") from None


def read_cases(path: Path) -> Iterator[Case]:
    return map(Line.parse, read_lines(path))
