"""Immutable files in memory. Models travel as these, so that what was hashed is what runs."""

import fcntl
import hashlib
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from nnservice.numerics.elements import Bytes

CHUNK = 1 << 20
_FROZEN = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def seals(fd: int) -> int:
    """The descriptor's seals; none for a file that cannot have any."""
    try:
        return fcntl.fcntl(fd, fcntl.F_GET_SEALS)
    except OSError:
        return 0


def is_frozen(fd: int) -> bool:
    return seals(fd) & _FROZEN == _FROZEN


def read_range(fd: int, offset: int, length: int) -> Iterator[bytes]:
    """Read without mapping, so that a file cut short ends the iteration and not the process."""
    end = offset + length
    while offset < end and (chunk := os.pread(fd, min(CHUNK, end - offset), offset)):
        offset += len(chunk)
        yield chunk


class SealedFile:
    """Owns a memfd. It is appended to, then sealed, then only read."""

    def __init__(self, fd: int | None = None) -> None:
        """Take over the descriptor of a sealed memfd, or start an empty one."""
        self.fd = os.memfd_create("nnservice-model", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING) if fd is None else fd

    @classmethod
    def of(cls, pieces: Iterable[Bytes]) -> "SealedFile":
        file = cls()
        try:
            file.append(pieces)
            return file.seal()
        except BaseException:
            file.close()
            raise

    def append(self, pieces: Iterable[Bytes]) -> None:
        with open(self.fd, "ab", closefd=False) as stream:
            stream.writelines(pieces)

    def seal(self) -> "SealedFile":
        if not is_frozen(self.fd):
            fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, _FROZEN)
        return self

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    @property
    def path(self) -> str:
        """A name for libraries that load only from paths; valid in this process until `close`."""
        return f"/proc/self/fd/{self.fd}"

    def view(self) -> memoryview:
        """The content, mapped read-only for as long as anything refers to it."""
        size = self.size
        return memoryview(mmap.mmap(self.fd, size, mmap.MAP_PRIVATE, mmap.PROT_READ) if size else b"")

    def chunks(self) -> Iterator[bytes]:
        return read_range(self.fd, 0, self.size)

    def digest(self) -> bytes:
        sha = hashlib.sha256()
        for chunk in self.chunks():
            sha.update(chunk)
        return sha.digest()

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


Files: TypeAlias = Mapping[str, SealedFile]
"""A model: its main file under the name MAIN, and the files that it refers to under their own names."""

MAIN = ""
WEIGHTS = "weights"  # an OpenVINO model's .bin, or the constants that an NNAPI graph refers to
SAMPLES = ".samples.npz"  # inputs for the trial that engine="auto" runs


def close_files(files: Files) -> None:
    for file in files.values():
        file.close()
