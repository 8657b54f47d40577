"""What a .tflite file says about itself, and the class labels that are zipped onto its end."""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

from flatbuffers.number_types import Int8Flags
from flatbuffers.table import Table

from nnservice.engines.litert.tflite import each, text
from nnservice.v1.service_pb2 import ModelMetadata

# Field numbers in the schema of TFLITE_METADATA, for which LiteRT has no reader.
_NAME, _DESCRIPTION, _SUBGRAPHS = 0, 1, 3
_PROPERTIES = {"version": 2, "author": 4, "license": 5}
_OUTPUTS, _FILES, _FILE_TYPE = 3, 6, 2
_AXIS_LABELS = 2  # a file's type
_MAX_LABEL_BYTES = 1 << 20
_DAMAGE = (struct.error, TypeError, ValueError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read(model: Any, content: bytes, subgraph: int, outputs: Sequence[str]) -> ModelMetadata:
    """The interpreter ignores this part of a file, so damage in it costs only the rest of the metadata."""
    metadata = ModelMetadata(producer=text(model.Description()), graph_name=text(model.Subgraphs(subgraph).Name()))
    with contextlib.suppress(*_DAMAGE):
        entries = {entry.Name(): entry.Buffer() for entry in each(model, "Metadata")}
        raw = bytes(model.Buffers(entries[b"TFLITE_METADATA"]).DataAsNumpy().data)
        root = Table(raw, int.from_bytes(raw[:4], "little"))
        metadata.graph_name, metadata.description = _string(root, _NAME), _string(root, _DESCRIPTION)
        metadata.properties.update({key: value for key, at in _PROPERTIES.items() if (value := _string(root, at))})
        for name, tensor in zip(outputs, _tables(_tables(root, _SUBGRAPHS)[subgraph], _OUTPUTS), strict=False):
            files = [file for file in _tables(tensor, _FILES) if _file_type(file) == _AXIS_LABELS]
            if files:  # any others are translations
                labels = _lines(content, _string(files[0], _NAME))
                metadata.labels[name].names.extend(labels)
    return metadata


def _slot(field: int) -> int:
    return 4 + 2 * field


def _string(table: Any, field: int) -> str:
    offset = table.Offset(_slot(field))
    return text(table.String(table.Pos + offset)) if offset else ""


def _file_type(file: Any) -> int:
    return int(file.GetSlot(_slot(_FILE_TYPE), 0, Int8Flags))


def _tables(table: Any, field: int) -> list[Any]:
    offset = table.Offset(_slot(field))
    count = table.VectorLen(offset) if offset else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in range(count)]


def _lines(content: bytes, name: str) -> list[str]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(name) as member:
        raw = member.read(_MAX_LABEL_BYTES + 1)
    lines = raw.removeprefix(b"\xef\xbb\xbf").splitlines()
    return list(map(text, lines)) if len(raw) <= _MAX_LABEL_BYTES else []
