"""A model as the client holds it: a sealed copy of its files, from which it can be prepared again at any time."""

import mmap
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import EncodeError, Message
from numpy.typing import ArrayLike

from nnservice.errors import InvalidArgument, InvalidModel, MissingFiles
from nnservice.memory.pool import storage_error
from nnservice.memory.sealed import CHUNK, MAIN, SAMPLES, WEIGHTS, Files, SealedFile, close_files
from nnservice.model import Model
from nnservice.model.paths import companion
from nnservice.numerics.elements import Bytes
from nnservice.numerics.tensorfile import archive

T = TypeVar("T")

ModelSource: TypeAlias = str | os.PathLike[str] | Bytes | Message | Model
Samples: TypeAlias = Mapping[str, ArrayLike]


class Snapshot:
    """Owns its files. `extra` gives some that the model refers to, by name."""

    def __init__(
        self, source: ModelSource, extra: Mapping[str, Bytes] | None = None, samples: Samples | None = None
    ) -> None:
        self.files: dict[str, SealedFile] = {}
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        try:
            contents = _contents(source) | {name: [data] for name, data in (extra or {}).items()}
            if self._path and self._path.suffix.lower() == ".xml" and self._path.with_suffix(".bin").exists():
                contents.setdefault(WEIGHTS, _read(self._path.with_suffix(".bin")))
            if samples is not None:
                contents[SAMPLES] = [archive({name: np.asarray(value) for name, value in samples.items()})]
            for name, pieces in contents.items():
                self._add(name, pieces)
        except BaseException:
            self.close()
            raise

    def complete(self, attempt: Callable[[Files], T]) -> T:
        """Call `attempt`, and again with each file that it finds missing and that lies in the model's folder."""
        while True:
            try:
                return attempt(self.files)
            except MissingFiles as missing:
                self.add_missing(missing)

    def close(self) -> None:
        close_files(self.files)

    def _add(self, name: str, pieces: Iterable[Bytes]) -> None:
        try:
            self.files[name] = SealedFile.of(pieces)
        except OSError as error:
            raise storage_error(f"read the model's file {error.filename or name!r}", error) from None

    def add_missing(self, missing: MissingFiles) -> None:
        names: Sequence[str] = [name for name in missing.names if name not in self.files]
        if self._path is None or not names:
            raise InvalidModel(f"{missing}; prepare it by its path, or pass them as files=") from None
        with mmap.mmap(self.files[MAIN].fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as main:
            for name in names:
                # The daemon says which, so make sure that the model does too, and that it stays in its folder.
                if main.find(name.encode()) < 0 or "\0" in name:
                    raise InvalidModel(str(missing)) from None
                self._add(name, _read(companion(self._path, name)))


def load(source: ModelSource, attempt: Callable[[Files], T]) -> T:
    """Call `attempt` with the model's files, which stay open."""
    return Snapshot(source).complete(attempt)


def _contents(source: ModelSource) -> dict[str, Iterable[Bytes]]:
    if isinstance(source, str | os.PathLike):
        return {MAIN: _read(Path(source))}
    if isinstance(source, Model):
        return dict(source.to_files())
    if isinstance(source, Bytes):
        return {MAIN: [source]}
    if isinstance(source, Message):
        try:
            return {MAIN: [source.SerializeToString()]}
        except (EncodeError, ValueError):
            raise InvalidModel(
                "the model is over protobuf's 2 GB; save it with external data, and pass its path"
            ) from None
    raise InvalidArgument(f"a model is a path, bytes, an onnx.ModelProto or a Model, not a {type(source).__name__}")


def _read(path: Path) -> Iterable[bytes]:
    with path.open("rb", 0) as stream:
        yield from iter(partial(stream.read, CHUNK), b"")
