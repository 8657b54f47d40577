"""A model's bytes on their way in: gathered into sealed files, within the limits, and hashed into its id."""

import hashlib
import os
from collections.abc import Iterable

from nnservice.daemon.background import close_later
from nnservice.daemon.quota import NOBODY, Charge, Quota
from nnservice.errors import InvalidArgument, InvalidModel, ResourceExhausted
from nnservice.memory.sealed import MAIN, Files, SealedFile, is_frozen, read_range
from nnservice.numerics.elements import Bytes
from nnservice.v1 import service_pb2 as pb

_MAX_FILES = 4096
_MAX_NAME = 1024


class Source:
    """Owns its files, and the share of the daemon's memory that they take. Adding and hashing can block."""

    def __init__(self, memory: Quota, max_size: int, user: str = NOBODY) -> None:
        self._memory, self._max_size = memory, max_size
        self._charge = Charge(user)
        self.files: dict[str, SealedFile] = {}
        self.size = 0
        self.compiled = False

    def expect(self, size: int) -> None:
        if size > self._max_size:
            raise ResourceExhausted(f"a model of {size} bytes is past the limit of {self._max_size} (--max-model-size)")

    def add(self, name: str, size: int, chunks: Iterable[Bytes]) -> None:
        """Append `size` bytes to a file."""
        self._reserve(name, size)
        if name not in self.files:
            self.files[name] = SealedFile()
        elif is_frozen(self.files[name].fd):  # it was taken over whole, and must now be ours to append to
            shared, self.files[name] = self.files[name], SealedFile()
            self.files[name].append(shared.chunks())
            shared.close()
        file = self.files[name]
        expected = file.size + size
        file.append(chunks)
        if file.size != expected:
            raise InvalidArgument(f"the model's file {name!r} changed size while it was read")

    def add_range(self, name: str, fd: int, offset: int, length: int) -> None:
        """Append part of a file. One that nobody can change any more is shared instead of copied."""
        if name not in self.files and is_frozen(fd) and (offset, length) == (0, os.fstat(fd).st_size):
            self._reserve(name, length)
            self.files[name] = SealedFile(os.open(f"/proc/self/fd/{fd}", os.O_RDONLY))
        else:
            self.add(name, length, read_range(fd, offset, length))

    def seal(self) -> None:
        if MAIN not in self.files or not self.files[MAIN].size:
            raise InvalidModel("the model is empty")
        for file in self.files.values():
            file.seal()

    def id(self, options: pb.ModelOptions, name: str) -> str:
        sha = hashlib.sha256()
        parts = [name.encode(), options.SerializeToString(deterministic=True)]
        for file_name, file in sorted(self.files.items()):
            parts += [file_name.encode(), file.digest()]
        for part in parts:
            sha.update(len(part).to_bytes(8, "little") + part)
        return sha.hexdigest()

    def copy_files(self) -> Files:
        """Descriptors of the caller's own, which outlast `close`."""
        return {name: SealedFile(os.dup(file.fd)) for name, file in self.files.items()}

    def close(self) -> None:
        for file in self.files.values():
            if file.fd >= 0:
                close_later(file.fd)
                file.fd = -1
        self._charge.refund()

    def _reserve(self, name: str, size: int) -> None:
        if len(name) > _MAX_NAME or (name not in self.files and len(self.files) >= _MAX_FILES):
            raise ResourceExhausted(f"a model may have {_MAX_FILES} files, with names of {_MAX_NAME} characters")
        self.expect(self.size + size)
        self._charge.add(self._memory, size)
        self.size += size
