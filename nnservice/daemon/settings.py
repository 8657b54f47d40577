"""Every setting of `nnservice serve`, declared once: its flag, variable, help and stated limit come from here."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nnservice.daemon import machine
from nnservice.errors import InvalidArgument

T = TypeVar("T")

_MEMORY = machine.memory()
_WORKER_MEMORY = 96 << 20  # a worker has about 20M of its own, which leaves the rest for models


def size(text: str) -> int:
    """Bytes, with an optional binary suffix: 512M, 4Gi, 2GB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?", text.strip().upper())
    if not match or not (parsed := int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))):
        raise ValueError(text)
    return parsed


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 1e6:
        raise ValueError(text)
    return float(text)


def addresses(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def log_format(text: str) -> str:
    if text not in ("text", "json"):
        raise ValueError(text)
    return text


def setting(default: T, parse: Callable[[str], Any], text: str, metavar: str = "") -> T:
    metadata = {"parse": parse, "help": text, "metavar": metavar or parse.__name__.upper()}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    socket: Path | None = setting(None, Path, "serve on this unix socket, with shared memory")
    listen: tuple[str, ...] = setting((), addresses, "serve on this TCP address; it may be repeated", "HOST:PORT")
    vsock: str = setting("", str, "serve virtual machines on this vsock address; CID -1 is any", "CID:PORT")
    metrics: str = setting("", str, "serve /metrics, /livez and /readyz over HTTP", "HOST:PORT")
    models: Path | None = setting(None, Path, "serve the models in this folder by name", "DIR")
    models_poll: float = setting(2.0, seconds, "look for changes in --models this often; 0 for never")
    cache: Path | None = setting(None, Path, "keep compiled models in this folder", "DIR")
    pool_root: Path | None = setting(None, Path, "let clients register the files beneath this folder as pools", "DIR")
    insecure: bool = setting(False, bool, "allow --vsock, and --listen beyond loopback without authentication")
    tls_cert: Path | None = setting(None, Path, "serve --listen with TLS, by this PEM certificate chain", "FILE")
    tls_key: Path | None = setting(None, Path, "the certificate's PEM key", "FILE")
    tls_client_ca: Path | None = setting(None, Path, "admit only TCP clients certified by these authorities", "FILE")
    tokens: Path | None = setting(None, Path, "admit only TCP clients with a token from these USER TOKEN lines", "FILE")
    rights: Path | None = setting(None, Path, "give local users and certificates rights by these lines", "FILE")
    log_format: str = setting("text", log_format, "write the log as text or json", "FORMAT")
    slow_request: float = setting(0.0, seconds, "log each request that takes longer than this, as failed ones are")
    engine: str = setting("", str, "the engine for models that name none, such as auto", "NAME")
    nnhal_device: str = setting("", str, "the OpenVINO device for nn-hal's float models, such as GPU", "NAME")
    cores: int = setting(
        machine.cores(), count, "threads for all workers together; by default, from cgroup and affinity"
    )

    connection_age: float = setting(0.0, seconds, "have clients reconnect this often, so that they find new replicas")
    drain_delay: float = setting(0.0, seconds, "after SIGTERM, report not ready but keep serving for this long")
    drain_timeout: float = setting(25.0, seconds, "how long accepted work may take to finish when a worker stops")
    idle_timeout: float = setting(600.0, seconds, "end workers, unheld models and RPC leases idle for this long")
    hang_timeout: float = setting(5.0, seconds, "kill a worker that neither answers nor computes for this long")
    kill_grace: float = setting(1.0, seconds, "kill a worker whose cancelled execution goes on for this long")

    max_execution_time: float = setting(600.0, seconds, "longest execution")
    max_prepare_time: float = setting(600.0, seconds, "longest load of a model")
    max_workers: int = setting(
        min(max(_MEMORY // _WORKER_MEMORY, 8), 1024),
        count,
        "worker processes; the least recently used makes way; by default, one for each 96M of memory",
    )
    max_queue: int = setting(256, count, "executions that wait for one model")
    max_requests: int = setting(512, count, "gRPC and HTTP requests in progress")
    max_clients: int = setting(1024, count, "leases, and likewise open execution streams")
    max_models: int = setting(2048, count, "prepared models")
    max_client_models: int = setting(512, count, "prepared models of one lease")
    max_pools: int = setting(16384, count, "pools and buffers")
    max_client_pools: int = setting(2048, count, "pools and buffers of one lease")
    max_client_bursts: int = setting(512, count, "burst channels of one lease")
    max_streams: int = setting(131072, count, "streams and sequences")
    max_client_streams: int = setting(32768, count, "streams of one lease, and likewise sequences of one user")
    max_pool_size: int = setting(64 << 30, size, "largest pool")
    max_tensor_size: int = setting(8 << 30, size, "largest tensor")
    max_inline_size: int = setting((2 << 30) - 1, size, "tensor bytes sent with one request")
    max_model_size: int = setting(_MEMORY // 2, size, "largest model; by default, half of the memory")
    max_memory: int = setting(
        _MEMORY * 3 // 4, size, "models, buffers, state and inline tensors; by default, 3/4 of the memory"
    )
    max_client_memory: int = setting(
        _MEMORY // 4, size, "buffers and state of one lease; by default, 1/4 of the memory"
    )
    max_worker_memory: int = setting(
        max(_MEMORY, 4 << 30), size, "private memory that one worker may reserve; by default, all, and at least 4G"
    )
    max_cache_size: int = setting(10 << 30, size, "size of --cache; the least recently used entries make way")

    def __post_init__(self) -> None:
        if self.models and not self.models.is_dir():
            raise InvalidArgument(f"--models {str(self.models)!r} is not a folder")
        if self.pool_root and not self.pool_root.is_dir():
            raise InvalidArgument(f"--pool-root {str(self.pool_root)!r} is not a folder")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        if (self.tls_cert or self.tokens) and not self.listen:
            raise InvalidArgument(
                "certificates and tokens are for --listen; a socket is guarded by its owner and group"
            )
        if self.vsock and (self.tls_client_ca or self.tokens):
            raise InvalidArgument("a driver on --vsock cannot authenticate; give it a daemon of its own")

    def limits(self) -> dict[str, float]:
        return {name.replace("_", "-"): value for name, value in vars(self).items() if name.startswith("max_")}
