"""Files that hold certificates, keys and tokens: checking them, and following them as they are rotated."""

import contextlib
import os
import re
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

from nnservice.errors import InvalidArgument

T = TypeVar("T")

TOKEN = re.compile(r"[!-~]+")
"""What a header can carry as it is."""

_MAX_FILE = 4 << 20
_INTERVAL = 0.25


class File(NamedTuple):
    name: str
    """For messages."""
    content: bytes


class Rotating(Generic[T]):
    """What `parse` makes of some files. While they are missing or it refuses them, its last answer stands.

    They are read again when asked for, at most four times a second. It is the bytes that are compared, so it does not
    matter whether they change in place, by a rename or, as in Kubernetes, through a link.
    """

    def __init__(
        self, paths: Sequence[Path | None], parse: Callable[..., T], report: Callable[[str], None] = lambda fault: None
    ) -> None:
        self._paths, self._parse, self._report = paths, parse, report
        self._lock = threading.Lock()
        self._files = [_read(path) for path in paths]
        self._value = parse(*self._files)
        self._due = monotonic() + _INTERVAL
        self.fault = ""
        """Why the files as they are now are not in use. Each change is passed to `report`, as is each reload."""

    def current(self) -> T:
        """The same object for as long as the files are unchanged."""
        if monotonic() >= self._due:
            with self._lock:
                if monotonic() >= self._due:
                    self._reload()
                    self._due = monotonic() + _INTERVAL
        return self._value

    def _reload(self) -> None:
        fault, changed = "", False
        try:
            if (files := [_read(path) for path in self._paths]) != self._files:
                self._value, self._files, changed = self._parse(*files), files, True
        except InvalidArgument as error:
            fault = str(error)
        if changed or fault != self.fault:
            self.fault = fault
            self._report(fault)


class Pem(NamedTuple):
    """One end's part in TLS: its certificate chain and key, and the authorities that it trusts."""

    chain: bytes | None
    key: bytes | None
    authorities: bytes | None

    @classmethod
    def parse(cls, chain: File | None, key: File | None, authorities: File | None) -> "Pem":
        """gRPC takes damaged files without complaint and then fails every handshake, so OpenSSL looks first."""
        server_context(chain, key, authorities)
        return cls(*(file.content if file else None for file in (chain, key, authorities)))


def server_context(chain: File | None, key: File | None, authorities: File | None) -> ssl.SSLContext:
    """With `authorities`, clients must show a certificate that one of them signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2", "http/1.1"])
    # A resumed session would skip the check of a client's certificate, which may have expired since.
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    # The chain is only checked, in a context of its own: its authority must not come to vouch for clients.
    for file, trusting in ((chain, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)), (authorities, context)):
        if file:
            with _in_memory(file) as path, _refusing(f"{file.name} does not hold whole PEM certificates"):
                trusting.load_verify_locations(path)
    if chain and key:
        fault = f"{key.name} does not hold the unencrypted PEM key of the certificate in {chain.name}"
        with _in_memory(chain) as chain_path, _in_memory(key) as key_path, _refusing(fault):
            context.load_cert_chain(chain_path, key_path, password=lambda: b"")
    if authorities:
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an intermediate authority needs no root beside it
    return context


def _read(path: Path | None) -> File | None:
    if path is None:
        return None
    name = repr(str(path))
    try:
        with path.open("rb") as stream:
            content = stream.read(_MAX_FILE + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {name}: {error.strerror}") from None
    if not 0 < len(content) <= _MAX_FILE:
        raise InvalidArgument(f"{name} is {f'larger than {_MAX_FILE} bytes' if content else 'empty'}")
    return File(name, content)


@contextlib.contextmanager
def _in_memory(file: File) -> Iterator[str]:
    """A path to the very bytes that were read; the file itself may have changed since."""
    with open(os.memfd_create("pem"), "wb", 0) as copy:
        copy.write(file.content)
        yield f"/proc/self/fd/{copy.fileno()}"


@contextlib.contextmanager
def _refusing(fault: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise InvalidArgument(f"{fault} ({error.reason})" if error.reason else fault) from None
