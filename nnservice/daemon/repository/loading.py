"""One try at loading one version of a model in --models: read its files and settings, prepare it, and warm it."""

import contextlib
import logging
import os
import stat
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnservice.daemon.prepared import Prepared
from nnservice.daemon.repository.host import Host
from nnservice.daemon.repository.layout import Stamp, Version, stamp
from nnservice.daemon.source import Source
from nnservice.errors import Error, InvalidArgument, InvalidModel, MissingFiles, Unavailable, WorkerLost
from nnservice.memory.sealed import MAIN, WEIGHTS
from nnservice.model.paths import companion
from nnservice.numerics.samples import generate
from nnservice.v1 import service_pb2 as pb

log = logging.getLogger(__name__)

_OPTIONS = {"engine": str, "device": str, "precision": str, "threads": int, "preference": str, "max_batch": int}
_PREFERENCES = [name.removeprefix("PREFERENCE_").lower() for name in pb.Preference.keys()[1:]]
_MAX_SETTINGS_SIZE = 1 << 16
_MAX_WARM_UP_BYTES = 256 << 20
_WARM_UP_SECONDS = 30.0


class Attempt:
    """It remembers each file that it looked at, so that it can tell when another try might end differently."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.error: Error | None = None
        self._files = {MAIN: version.path}
        if version.path.endswith(".xml"):
            self._files[WEIGHTS] = version.path.removesuffix(".xml") + ".bin"
        self._stamp = self.look()

    def look(self) -> Stamp:
        return stamp([self.version.settings, *self._files.values()])

    @property
    def outdated(self) -> bool:
        return self.look() != self._stamp

    def load(self, host: Host, name: str) -> Prepared:
        """The model, warm, with a hold for the lease."""
        if self.version.fault:
            raise InvalidModel(self.version.fault)
        model = self._prepare(host, name, _read_options(self.version.settings))
        try:
            _warm(host, model)
        except BaseException:
            host.release(model)
            raise
        return model

    def _prepare(self, host: Host, name: str, options: pb.ModelOptions) -> Prepared:
        while True:
            try:
                return host.prepare(self._read(host), options, name)
            except MissingFiles as missing:
                more = {n: str(companion(Path(self.version.path), n)) for n in missing.names if n not in self._files}
                if not more:
                    raise
                self._files = self._files | more
                self._stamp += stamp(more.values())

    def _read(self, host: Host) -> Source:
        source = host.new_source()
        try:
            for name, path in self._files.items():
                if name != WEIGHTS or os.path.lexists(path):  # an IR without constants needs no .bin
                    with _opened(path) as (fd, size):
                        source.expect(size)
                        host.make_room(size)
                        source.add_range(name, fd, 0, size)
            # Or a volume that was swapped just now would give us one version's graph and another's weights.
            if self.outdated:
                raise InvalidModel("its files changed while they were read")
        except BaseException:
            source.close()
            raise
        return source


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[int, int]]:
    """A regular file's descriptor and size."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:  # a FIFO must not keep us waiting
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise InvalidModel(f"{path!r} is not a regular file")
            yield file.fileno(), status.st_size
    except OSError as error:
        lasting = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError | PermissionError)
        raise (InvalidModel if lasting else Unavailable)(f"cannot read {path!r}: {error.strerror}") from None


def _read_options(path: str) -> pb.ModelOptions:
    if not os.path.lexists(path):
        return pb.ModelOptions()
    with _opened(path) as (fd, size):
        try:
            if size > _MAX_SETTINGS_SIZE:
                raise ValueError(f"it has {size} bytes, but may have {_MAX_SETTINGS_SIZE}")
            return _options(tomllib.loads(os.read(fd, size).decode("utf-8-sig")))
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{path!r}: {error}") from None


def _options(settings: dict[str, Any]) -> pb.ModelOptions:
    for key, value in settings.items():
        if key not in _OPTIONS:
            raise ValueError(f"{key!r} is not a setting; there are {', '.join(_OPTIONS)}")
        if type(value) is not _OPTIONS[key] or (isinstance(value, int) and not 0 <= value < 1 << 31):
            raise ValueError(f"{key} is {value!r}, but must be {'a count' if _OPTIONS[key] is int else 'a string'}")
    if (preference := settings.get("preference")) is not None:
        if preference not in _PREFERENCES:
            raise ValueError(f"preference is {preference!r}, but must be one of {', '.join(_PREFERENCES)}")
        settings["preference"] = f"PREFERENCE_{preference.upper()}"
    return pb.ModelOptions(**settings)


def _warm(host: Host, model: Prepared) -> None:
    """Run once on made-up inputs. A sound model may refuse those, but may not crash on them."""
    specs = model.signature
    shapes = [tuple(1 if isinstance(extent, str) else extent for extent in spec.shape or ()) for spec in specs.inputs]
    tensors = [(spec.type, shape) for spec, shape in zip(specs.inputs, shapes, strict=True)]
    if sum(element.nbytes(shape) for element, shape in tensors) > _MAX_WARM_UP_BYTES:
        return
    try:
        arrays = {spec.name: generate(*tensor) for spec, tensor in zip(specs.inputs, tensors, strict=True)}
        host.run(model, arrays, _WARM_UP_SECONDS)
    except WorkerLost:
        raise
    except Error as error:
        log.info("model %r is served cold, since it refused made-up inputs: %r", model.name, str(error))
