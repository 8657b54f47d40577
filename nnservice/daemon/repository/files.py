"""Reading the files of --models, and telling when they have changed."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from nnservice.errors import InvalidModel, Unavailable


class Stamp(NamedTuple):
    """Changes when the file does, or a link to it is turned, or it appears or goes."""

    inode: int = 0
    size: int = 0
    modified: int = 0
    status_changed: int = 0
    """A new owner or mode changes this too, and may make the file readable."""


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return Stamp()
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[int, int]]:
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


def read_file(path: str, max_size: int) -> bytes:
    with opened(path) as (fd, size):
        if size > max_size:
            raise InvalidModel(f"{path!r} has {size} bytes, but may have {max_size}")
        return os.read(fd, size)
