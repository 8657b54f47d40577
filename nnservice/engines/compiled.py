"""The files that `Session.export` gives: a manifest under the name MAIN, beside whatever the engine needs."""

import json
import os
from dataclasses import asdict
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict

from nnservice.engines.interface import Session
from nnservice.errors import InvalidModel
from nnservice.memory.sealed import MAIN, Files, SealedFile
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import ElementType
from nnservice.v1.service_pb2 import ModelMetadata

_MAGIC = b"nnservice compiled 2\n"
_SOURCE = "source"


def pack(session: Session, parts: Files, **details: Any) -> Files:
    """The parts are duplicated, not copied."""
    manifest = {
        "engine": session.engine,
        "reason": session.reason,
        "precision": session.precision,
        "warnings": session.warnings,
        "metadata": MessageToDict(session.metadata),
        "inputs": list(map(asdict, session.inputs)),
        "outputs": list(map(asdict, session.outputs)),
        **details,
    }
    files = {name: SealedFile(os.dup(file.fd)) for name, file in parts.items()}
    return {MAIN: SealedFile.of([_MAGIC, json.dumps(manifest).encode()]), **files}


def pack_source(session: Session, source: Files) -> Files:
    """For an engine with no compiled form, when the choice of that engine is worth keeping."""
    return pack(session, {f"{_SOURCE}{index}": file for index, file in enumerate(source.values())}, source=list(source))


class Compiled:
    """An export, read back."""

    def __init__(self, files: Files) -> None:
        self.files = files
        raw = bytes(files[MAIN].view())
        if not raw.startswith(_MAGIC):
            raise InvalidModel("the files are not a model that this version compiled")
        self.details: dict[str, Any] = json.loads(raw[len(_MAGIC) :])
        self.engine: str = self.details["engine"]
        self.reason: str = self.details["reason"]
        self.precision: str = self.details["precision"]
        self.warnings = tuple(self.details["warnings"])
        self.metadata = ParseDict(self.details["metadata"], ModelMetadata())
        self.inputs = tuple(map(_spec, self.details["inputs"]))
        self.outputs = tuple(map(_spec, self.details["outputs"]))
        self.source = {name: files[f"{_SOURCE}{index}"] for index, name in enumerate(self.details.get("source", ()))}


def _spec(fields: dict[str, Any]) -> TensorSpec:
    shape = None if fields["shape"] is None else tuple(fields["shape"])
    return TensorSpec(
        **{**fields, "type": ElementType(fields["type"]), "shape": shape, "aliases": tuple(fields["aliases"])}
    )
