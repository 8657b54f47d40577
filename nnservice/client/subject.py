"""A model as the daemon knows it, and what it takes to make the daemon know it again."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from nnservice.client.arguments import Describer
from nnservice.client.connection import Connection
from nnservice.client.source import Snapshot
from nnservice.client.upload import upload
from nnservice.errors import InvalidArgument, NotFound, UnknownModel
from nnservice.model.signature import Signature
from nnservice.v1 import service_pb2 as pb


class Replaced(NotFound):
    """A model of --models has a new version with other inputs or outputs."""

    def __init__(self) -> None:
        super().__init__("the model was replaced by a version with other inputs or outputs; bind it again")


class Subject:
    """It comes from a snapshot, from a name in --models, or else from the cache token in `head`."""

    def __init__(
        self,
        connection: Connection,
        head: pb.PrepareRequest,
        deadline: float | None,
        snapshot: Snapshot | None = None,
        name: pb.ModelId | None = None,
    ) -> None:
        self.connection, self.head, self.snapshot, self.name = connection, head, snapshot, name
        self._lock = threading.RLock()
        self._released = False
        self.info: pb.ModelInfo = self._establish(deadline)
        self.describer = Describer(connection, Signature.unpack(self.info))

    def renew(self, known: pb.ModelInfo, deadline: float | None) -> None:
        """The daemon has said that it does not know the model that `known` describes."""
        with self.kept():
            if self.info is not known:
                return  # another thread has seen to it
            info = self._establish(deadline)
            if not self.snapshot and not self.name and info.id != known.id:
                self.connection.release("ReleaseModel", pb.ModelId(id=info.id))
                raise NotFound("the model is gone, and its cache token now names another; prepare it again")
            self.adopt(info)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """The snapshot stays open for the length of the block."""
        with self._lock:
            if self._released:
                raise InvalidArgument("this PreparedModel is closed")
            yield

    def ensure_known(self) -> None:
        info = self.info
        try:
            self.connection.attempt("GetModel", pb.ModelId(id=info.id))
        except UnknownModel:
            self.renew(info, None)

    def adopt(self, info: pb.ModelInfo) -> None:
        if (signature := Signature.unpack(info)) != self.describer.signature:
            self.describer = Describer(self.connection, signature)
        self.info = info

    def release(self) -> None:
        with nullcontext() if self.connection.ended else self._lock:  # a fork may have copied it while it was held
            self._released = True
            self.connection.release("ReleaseModel", pb.ModelId(id=self.info.id))
            if self.snapshot:
                self.snapshot.close()

    def _establish(self, deadline: float | None) -> Any:
        connection, head = self.connection, self.head
        if self.snapshot:
            return self.snapshot.complete(lambda files: upload(connection, "PrepareModel", head, files, deadline))
        if self.name:
            return connection.request("GetModel", self.name, deadline)
        request = pb.PrepareFromCacheRequest(cache_token=head.cache_token, priority=head.priority)
        return connection.request("PrepareModelFromCache", request, deadline)
