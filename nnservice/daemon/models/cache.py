"""The compilation cache: a folder of compiled models, and of users' tokens that point to them.

Each is one file, named by a hash that takes in the engines' versions and the CPU, and renamed into place when whole:

    SHA-256 of the file's name and the next line, in hex
    one line of JSON; for a model, it lists the name, size and SHA-256 of each of its files
    the bytes of those files

Nothing here is trusted until its digests match, and no failure to write is anyone's error.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import platform
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from nnservice import __version__
from nnservice.daemon.models.source import Source
from nnservice.daemon.settings import Settings
from nnservice.errors import Error, InvalidArgument, NotFound
from nnservice.memory.sealed import Files, read_range
from nnservice.v1 import service_pb2 as pb

log = logging.getLogger(__name__)

TOKEN_SIZE = 32
_FORMAT = 1
_MAX_HEADER = 8 << 20
_BLOCK = 4096  # the least that a file takes of a disk
_ABANDONED = 3600  # seconds after which a half-written file cannot be another daemon's work in progress


def check_token(token: bytes) -> None:
    if len(token) != TOKEN_SIZE:
        raise InvalidArgument(f"a cache token has {TOKEN_SIZE} bytes, not {len(token)}")


class Cache:
    def __init__(self, settings: Settings, engines: Mapping[str, str]) -> None:
        assert settings.cache is not None
        self._folder, self._max_size = settings.cache, settings.max_cache_size
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidArgument(f"cannot use --cache {str(self._folder)!r}: {error.strerror}") from None
        self._stamp = [_FORMAT, __version__, sorted(engines.items()), platform.machine(), _cpu()]

    def load(self, id_: str, into: Source) -> pb.ModelOptions | None:
        """Fill `into` and return the model's options, or close it and return None."""
        path = self._path("model", id_)
        try:
            with path.open("rb") as stream:
                header, offset = _read_header(path, stream), stream.tell()
                for name, size, digest in header["files"]:
                    if _copy_hashing(into, name, size, read_range(stream.fileno(), offset, size)) != digest:
                        raise ValueError("a digest does not match")
                    offset += size
                if offset != os.fstat(stream.fileno()).st_size:
                    raise ValueError("it is longer than its header says")
            into.seal()
            into.compiled = header["compiled"]
            _touch(path)
            return pb.ModelOptions.FromString(bytes.fromhex(header["options"]))
        except (ValueError, InvalidArgument) as error:
            log.warning("discarding the damaged cache entry of model %s: %s", id_[:12], error)
            self.discard(id_)
        except (OSError, Error):
            pass
        into.close()
        return None

    def store(self, id_: str, options: pb.ModelOptions, files: Files, compiled: bool) -> None:
        path, size = self._path("model", id_), sum(file.size for file in files.values())
        if size <= self._max_size and not path.exists():  # before hashing, since a worker's file can be a vast hole
            listing = [[name, file.size, file.digest().hex()] for name, file in files.items()]
            header = {"options": options.SerializeToString().hex(), "compiled": compiled, "files": listing}
            content = itertools.chain.from_iterable(file.chunks() for file in files.values())
            self._write(path, header, content, size)

    def discard(self, id_: str) -> None:
        with contextlib.suppress(OSError):
            self._path("model", id_).unlink()

    def find_token(self, user: str, token: bytes) -> str:
        check_token(token)
        path = self._path("token", user, token.hex())
        try:
            with path.open("rb") as stream:
                id_: str = _read_header(path, stream)["model"]
        except (OSError, ValueError):
            raise NotFound("the cache has no model under this token; prepare it again") from None
        _touch(path)
        return id_

    def store_token(self, user: str, token: bytes, id_: str) -> None:
        path = self._path("token", user, token.hex())
        with contextlib.suppress(OSError):  # if the write fails, the token must not go on naming an older model
            path.unlink()
        self._write(path, {"model": id_}, [], 0)

    def _path(self, kind: str, *key: str) -> Path:
        return self._folder / f"{hashlib.sha256(json.dumps([self._stamp, key]).encode()).hexdigest()}.nn{kind}"

    def _write(self, path: Path, header: dict[str, Any], content: Iterable[bytes], size: int) -> None:
        line = json.dumps(header).encode() + b"\n"
        try:
            if not self._make_room(size + len(line) + _BLOCK):
                return
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".nnpart", delete=False) as stream:
                try:
                    stream.writelines(itertools.chain([_checksum(path, line), line], content))
                    stream.flush()
                    os.replace(stream.name, path)
                finally:
                    Path(stream.name).unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot write to the cache: %s", error.strerror)

    def _make_room(self, size: int) -> bool:
        if size > self._max_size:
            return False
        entries = []
        for path in self._folder.glob("*.nn*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix == ".nnpart" and time.time() - status.st_mtime > _ABANDONED:
                    path.unlink()
                elif path.suffix in (".nnmodel", ".nntoken", ".nnpart"):
                    entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK), path))
        excess = size + sum(taken for _, taken, _ in entries) - self._max_size
        for _, taken, path in sorted(entries):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= taken
        return True


def _checksum(path: Path, line: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + line).hexdigest().encode() + b"\n"


def _read_header(path: Path, stream: IO[bytes]) -> Any:
    checksum, line = stream.readline(100), stream.readline(_MAX_HEADER)
    if checksum != _checksum(path, line):
        raise ValueError("its header's digest does not match")
    return json.loads(line)


def _copy_hashing(into: Source, name: str, size: int, chunks: Iterable[bytes]) -> str:
    """Hash on a second core while this one copies: the two take about as long."""
    sha = hashlib.sha256()
    with ThreadPoolExecutor(1) as hasher:

        def hashed() -> Iterator[bytes]:
            for chunk in chunks:
                done = hasher.submit(sha.update, chunk)
                yield chunk
                done.result()

        into.add(name, size, hashed())
    return sha.hexdigest()


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _cpu() -> list[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return sorted({line for line in lines if line.lower().startswith(("model name", "flags", "features", "cpu part"))})
