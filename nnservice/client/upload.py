"""Sending a model's files: as pools where memory can be shared, and in chunks where it cannot."""

import contextlib
from collections.abc import Iterator
from typing import Any

from nnservice.client.connection import Connection
from nnservice.memory.pool import ASHMEM
from nnservice.memory.sealed import Files
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

_WORTH_A_POOL = 1 << 16


def upload(connection: Connection, method: str, head: pb.PrepareRequest, files: Files, deadline: float | None) -> Any:
    with contextlib.ExitStack() as stack:
        pools: dict[str, int] = {}
        for name, file in files.items():
            if connection.local and file.size >= _WORTH_A_POOL:
                pools[name] = connection.add_pool(
                    pb.Pool(kind=ASHMEM, size=file.size, read_only=True), file.fd, deadline
                )
                stack.callback(connection.drop_pool, pools[name])
        return connection.retrying(lambda: connection.call(method, pieces(head, files, pools), deadline), deadline)


def pieces(head: pb.PrepareRequest, files: Files, pools: dict[str, int]) -> Iterator[pb.PrepareRequest]:
    first = pb.PrepareRequest(total_size=sum(file.size for file in files.values()))
    first.MergeFrom(head)
    yield first
    for name, file in files.items():
        if name in pools:
            yield pb.PrepareRequest(file=name, location=execution_pb2.Location(pool=pools[name], length=file.size))
        else:
            for chunk in file.chunks() if file.size else [b""]:
                yield pb.PrepareRequest(file=name, data=chunk)
    yield pb.PrepareRequest(last=True)
