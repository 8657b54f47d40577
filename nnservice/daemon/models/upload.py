"""Gathering the pieces in which a client sends a model."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager

from nnservice.daemon.background import in_thread
from nnservice.daemon.models.cache import check_token
from nnservice.daemon.models.source import Source
from nnservice.daemon.resources.leases import check_priority
from nnservice.daemon.resources.pools import PoolEntry
from nnservice.errors import InvalidArgument
from nnservice.v1 import service_pb2 as pb


async def receive_model(
    pieces: AsyncIterator[pb.PrepareRequest],
    source: Source,
    make_room: Callable[[int], None],
    borrow_pool: Callable[[int], AbstractContextManager[tuple[PoolEntry, int]]],
) -> pb.PrepareRequest:
    """Fill `source`, or close it and raise. Returns the first piece, which has the options."""
    try:
        head = await anext(pieces, pb.PrepareRequest())
        check_priority(head.priority)
        if head.cache_token:
            check_token(head.cache_token)
        source.expect(head.total_size)
        make_room(head.total_size)
        piece: pb.PrepareRequest | None = head
        while piece is not None:
            if piece.HasField("location"):
                place = piece.location
                with borrow_pool(place.pool) as (entry, fd):
                    if entry.buffer or place.offset + place.length > entry.spec.size:
                        end = place.offset + place.length
                        raise InvalidArgument(f"a piece of the model ends at byte {end}, outside pool {place.pool}")
                    await in_thread(source.add_range, piece.file, fd, entry.spec.offset + place.offset, place.length)
            elif piece.HasField("data"):
                data = piece.data
                await in_thread(source.add, piece.file, len(data), [data])
            piece = None if piece.last else await anext(pieces, None)
    except BaseException:
        source.close()
        raise
    return head
