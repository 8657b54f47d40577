"""The blocking client: where a program starts."""

import functools
import os
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Self, TypeVar, Unpack

from nnservice.client import background
from nnservice.client.core import Core, new_connection
from nnservice.client.credentials import Security
from nnservice.client.misuse import guarded
from nnservice.client.model import PreparedModel
from nnservice.client.pools import Buffer

P = ParamSpec("P")
T = TypeVar("T")
_Core = Core[PreparedModel, Buffer]


def _blocking(method: Callable[Concatenate[_Core, P], background.Work[T]]) -> Callable[Concatenate["Client", P], T]:
    @guarded
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **options: P.kwargs) -> T:
        return background.run(method(self._core, *args, **options))

    return call


class Client:
    """A connection to a daemon, and a lease on all that is prepared or allocated through it. Safe across threads.

    `target` is `unix:PATH` or `HOST:PORT`, by default from NNSERVICE_TARGET. Whenever the daemon is absent, at first
    or after a restart, calls wait up to `wait` seconds for it. `Security` has the options for TLS and tokens.
    """

    @guarded
    def __init__(
        self,
        target: str | os.PathLike[str] | None = None,
        *,
        shared_memory: bool = True,
        wait: float = 10.0,
        **security: Unpack[Security],
    ) -> None:
        connection = new_connection(target, shared_memory=shared_memory, wait=wait, **security)
        self.target, self.shared_memory, self.security = connection.target, connection.local, security
        self._core = Core(connection, PreparedModel, Buffer)
        try:
            background.run(self._core.connect())
        except BaseException:
            self.close()
            raise

    capabilities = _blocking(_Core.capabilities)
    status = _blocking(_Core.status)
    supported_operations = _blocking(_Core.supported_operations)
    inspect = _blocking(_Core.inspect)
    prepare = _blocking(_Core.prepare)
    prepare_from_cache = _blocking(_Core.prepare_from_cache)
    model = _blocking(_Core.model)
    create_pool = _blocking(_Core.create_pool)
    map_pool = _blocking(_Core.map_pool)
    allocate = _blocking(_Core.allocate)

    def close(self) -> None:
        """End the lease, and with it everything that this client holds."""
        background.finish(self._core.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
