"""The Python client."""

from nnservice.client.aio import AsyncClient
from nnservice.client.arguments import Conversion
from nnservice.client.client import Client
from nnservice.client.execution import Execution, Fence
from nnservice.client.model import PreparedModel
from nnservice.client.pools import Buffer, Pool, Region
from nnservice.client.streams import Stream

__all__ = [
    "AsyncClient",
    "Buffer",
    "Client",
    "Conversion",
    "Execution",
    "Fence",
    "Pool",
    "PreparedModel",
    "Region",
    "Stream",
]
