"""The client: where a program starts."""

import contextlib
import operator
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

from nnservice.client.connection import Connection
from nnservice.client.credentials import Security
from nnservice.client.execution import HasDescriptor
from nnservice.client.misuse import guarded
from nnservice.client.model import PreparedModel
from nnservice.client.pools import Buffer, Pool
from nnservice.client.private import TARGET_VARIABLE
from nnservice.client.source import ModelSource, Samples, Snapshot
from nnservice.client.subject import Subject
from nnservice.client.terms import deadline_of
from nnservice.client.upload import upload
from nnservice.errors import InvalidArgument, NotFound
from nnservice.memory.pool import ASHMEM, MMAP_FD, new_ashmem
from nnservice.numerics.elements import ByteOrder, Bytes
from nnservice.v1 import service_pb2 as pb

B = TypeVar("B", bound=Buffer)
Priority = Literal["low", "medium", "high"]
Role = tuple[PreparedModel, str]


class ModelOptions(TypedDict, total=False):
    """These and the model's content decide its id. None leaves a choice to the daemon."""

    engine: str | None
    device: str | None
    precision: str | None
    threads: int | None
    preference: Literal["fast_single_answer", "sustained_speed", "low_power"] | None
    max_batch: int | None
    signature: str | None
    pad: Mapping[str, float] | Literal["auto"] | None
    tolerance: float | None
    state: Mapping[str, str] | Literal["auto"] | None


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
        target = f"unix:{os.fspath(target)}" if isinstance(target, os.PathLike) else target
        self.target = target or os.environ.get(TARGET_VARIABLE, "")
        if not self.target:
            raise InvalidArgument(f"give the client a target, or set {TARGET_VARIABLE}")
        self.security = security
        self._connection = Connection(self.target, shared_memory, float(wait), security)
        self._handles = weakref.WeakSet[PreparedModel]()
        try:
            self._connection.retrying(lambda: None)
        except BaseException:
            self._connection.close()
            raise

    @property
    def shared_memory(self) -> bool:
        return self._connection.local

    def capabilities(self) -> pb.Capabilities:
        answer: pb.Capabilities = self._connection.request("GetCapabilities", pb.Empty())
        return answer

    def status(self) -> pb.Status:
        answer: pb.Status = self._connection.request("GetStatus", pb.Empty())
        return answer

    @guarded
    def supported_operations(
        self, source: ModelSource, *, files: Mapping[str, Bytes] | None = None, **options: Unpack[ModelOptions]
    ) -> list[pb.SupportedOperations.Answer]:
        """For each operation of the main graph: its name, whether it is supported, and if not, why."""
        head = _head("medium", None, options)
        with contextlib.closing(Snapshot(source, files)) as snapshot:
            answer = snapshot.complete(
                lambda all_: upload(self._connection, "GetSupportedOperations", head, all_, None)
            )
        return list(answer.operations)

    @guarded
    def prepare(
        self,
        source: ModelSource,
        *,
        files: Mapping[str, Bytes] | None = None,
        samples: Samples | None = None,
        priority: Priority = "medium",
        cache_token: bytes | None = None,
        name: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ModelOptions],
    ) -> PreparedModel:
        """Load a model: a path, bytes, an `onnx.ModelProto` or a `Model`.

        `files` gives what a model that has no path refers to, and `samples` the inputs on which engine="auto" tries it.
        """
        self._connection.check()
        self._connection.release_abandoned()
        head, deadline = _head(priority, cache_token, options, name), deadline_of(timeout)
        snapshot = Snapshot(source, files, samples)
        try:
            return self._handle(Subject(self._connection, head, deadline, snapshot))
        except BaseException:
            snapshot.close()
            raise

    @guarded
    def prepare_from_cache(
        self, cache_token: bytes, *, priority: Priority = "medium", timeout: float | None = None
    ) -> PreparedModel:
        """The model that this user last prepared with this token. `NotFound` means that it must be prepared again."""
        return self._handle(Subject(self._connection, _head(priority, cache_token, {}), deadline_of(timeout)))

    @guarded
    def model(self, name: str, *, version: int | str | None = None, priority: Priority = "medium") -> PreparedModel:
        """A model that the daemon serves from --models. Without a `version`, the handle follows it to each new one."""
        if not name:
            raise NotFound("a model's name cannot be empty")
        served = pb.ModelId(id=name, version="" if version is None else str(version))
        return self._handle(Subject(self._connection, _head(priority, None, {}), None, name=served))

    @guarded
    def create_pool(self, size: int, *, byte_order: ByteOrder = sys.byteorder) -> Pool:
        """An ashmem pool: new, zeroed memory."""
        size = _positive(size, "size")
        with new_ashmem(size) as fd:
            return self._pool(ASHMEM, fd, size, 0, True, byte_order)

    @guarded
    def map_pool(
        self,
        file: int | HasDescriptor,
        size: int,
        offset: int = 0,
        *,
        writable: bool = True,
        byte_order: ByteOrder = sys.byteorder,
    ) -> Pool:
        """An mmap_fd pool: a range of an open file, which the caller may then close."""
        fd = file if isinstance(file, int) else file.fileno()
        if fd < 0 or offset < 0:
            raise InvalidArgument(f"a pool cannot lie at offset {offset} of descriptor {fd}")
        return self._pool(MMAP_FD, fd, _positive(size, "size"), operator.index(offset), writable, byte_order)

    def allocate(
        self, *, inputs: Sequence[Role] = (), outputs: Sequence[Role] = (), shape: Sequence[int] = ()
    ) -> Buffer:
        """A buffer in the daemon, for these (model, name) inputs and outputs. `shape` is needed if none fixes it."""
        return self._allocate(Buffer, inputs, outputs, shape)

    @guarded
    def _allocate(
        self, kind: type[B], inputs: Sequence[Role] = (), outputs: Sequence[Role] = (), shape: Sequence[int] = ()
    ) -> B:
        if not all(isinstance(role, tuple | list) and len(role) == 2 for role in (*inputs, *outputs)):
            raise InvalidArgument("a buffer's inputs and outputs are lists of (model, name) pairs")
        roles = [(model, name, False) for model, name in inputs] + [(model, name, True) for model, name in outputs]
        if min(shape, default=0) < 0:
            raise InvalidArgument(f"a buffer cannot have shape {list(shape)}")

        def attempt() -> B:
            for model, _, _ in roles:
                model.check()
                model._subject.ensure_known()
            packed = [pb.AllocateRequest.Role(model=model.id, name=name, output=out) for model, name, out in roles]
            info = self._connection.attempt("AllocateBuffer", pb.AllocateRequest(roles=packed, shape=shape))
            return kind(self._connection, info)

        self._connection.release_abandoned()
        return self._connection.retrying(attempt)

    def close(self) -> None:
        """End the lease, and with it everything that this client holds."""
        self._connection.close()
        for model in list(self._handles):
            model.close()
        self._connection.release_abandoned()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _handle(self, subject: Subject) -> PreparedModel:
        model = PreparedModel(subject)
        self._handles.add(model)
        return model

    def _pool(self, kind: str, fd: int, size: int, offset: int, writable: bool, order: ByteOrder) -> Pool:
        self._connection.check()
        self._connection.release_abandoned()
        return Pool(self._connection, kind, fd, size, offset, writable, order)


def _positive(value: int, name: str) -> int:
    if operator.index(value) < 1:
        raise InvalidArgument(f"{name} is {value}, but must be at least 1")
    return operator.index(value)


def _member(enum: Any, prefix: str, value: object) -> str:
    names = [name.removeprefix(prefix).lower() for name in enum.keys()[1:]]
    if str(value).lower() not in names:
        raise InvalidArgument(f"{value!r} is not a {prefix.rstrip('_').lower()}; there are {', '.join(names)}")
    return prefix + str(value).upper()


def _head(
    priority: Priority, cache_token: bytes | None, options: ModelOptions, name: str | None = None
) -> pb.PrepareRequest:
    chosen: dict[str, Any] = {option: value for option, value in options.items() if value is not None}
    if unknown := chosen.keys() - ModelOptions.__annotations__.keys():
        raise InvalidArgument(f"{min(unknown)!r} is not an option; there are {', '.join(ModelOptions.__annotations__)}")
    if "preference" in chosen:
        chosen["preference"] = _member(pb.Preference, "PREFERENCE_", chosen["preference"])
    for option in ("pad", "state"):
        if chosen.get(option) == "auto":
            chosen[f"{option}_auto"] = bool(chosen.pop(option))
        elif not isinstance(chosen.get(option, {}), Mapping):
            raise InvalidArgument(f"`{option}` is {chosen[option]!r}, but must be 'auto' or a mapping by input name")
    try:
        return pb.PrepareRequest(
            options=pb.ModelOptions(**chosen),
            priority=_member(pb.Priority, "PRIORITY_", priority),
            cache_token=cache_token,
            name=name,
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the options {chosen}, the name or the cache token are wrong: {error}") from None
