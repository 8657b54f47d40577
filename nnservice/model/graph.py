"""An NNAPI model as plain data, shaped like the HAL's. Nothing here checks it: see `validation`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnservice.errors import InvalidArgument, InvalidModel
from nnservice.memory.sealed import MAIN, WEIGHTS, Files
from nnservice.model import case_json, serial
from nnservice.model.signature import TensorSpec
from nnservice.model.subgraph import Subgraph
from nnservice.numerics.elements import Bytes


@dataclass(frozen=True)
class Model:
    subgraphs: tuple[Subgraph, ...]
    """The main graph, then those that IF and WHILE refer to."""
    relaxed: bool = False
    """float32 may be computed with the range and precision of float16."""

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Any of them may be left out of a request; the operation that reads it decides whether that is an error."""
        named = zip(self.main.input_names, self.main.inputs, strict=True)
        return tuple(self.main.operands[index].spec(name, optional=True) for name, index in named)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        named = zip(self.main.output_names, self.main.outputs, strict=True)
        return tuple(self.main.operands[index].spec(name) for name, index in named)

    @staticmethod
    def from_case(case: Mapping[str, Any]) -> "Model":
        """The model in one parsed line of a case file. Input and expected values are not needed."""
        return Model(case_json.subgraphs(case), case_json.field(case, "relaxed", bool, False))

    def to_files(self) -> dict[str, list[Bytes]]:
        """The pieces of the main file and, if there are large constants, of the weights. These are not copied."""
        return serial.to_files(self.subgraphs, self.relaxed)

    @staticmethod
    def parse(main: Bytes, weights: Bytes | None = None) -> "Model":
        """Parse, without validating. Large constants are views of the weights."""
        return Model(*serial.parse(main, weights))

    @staticmethod
    def from_files(files: Files) -> "Model":
        return Model.parse(files[MAIN].view(), files[WEIGHTS].view() if WEIGHTS in files else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained `.nnapi` file, which `load` and `Client.prepare` both read."""
        content = serial.to_one_file(self.subgraphs, self.relaxed)
        try:
            Path(path).write_bytes(content)
        except OSError as error:
            raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Model":
        try:
            return Model.parse(Path(path).read_bytes())
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
        except InvalidModel as error:
            raise InvalidModel(f"{path}: {error}") from None
