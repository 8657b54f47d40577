"""What the gRPC edges share."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from nnservice.edges.transport.call import Call

M = TypeVar("M", bound=Message)

MAX_MESSAGE = (2 << 30) - (1 << 20)
"""The most tensor bytes that protobuf can parse in one message."""


async def messages(call: Call, kind: type[M]) -> AsyncIterator[M]:
    async for message in call:
        yield kind.FromString(message)  # type: ignore[arg-type]


def unary(kind: Any) -> Callable[[Callable[[Any, Call, Any], Awaitable[Any]]], Callable[[Any, Call], Awaitable[Any]]]:
    """Give an `async def Method(self, call, request)` its one request, parsed as `kind`."""

    def decorate(method: Callable[[Any, Call, Any], Awaitable[Any]]) -> Callable[[Any, Call], Awaitable[Any]]:
        @functools.wraps(method)
        async def serve(self: Any, call: Call) -> Any:
            return await method(self, call, kind.FromString(await call.read()))

        return serve

    return decorate
