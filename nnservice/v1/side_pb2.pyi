from nnservice.v1 import execution_pb2 as _execution_pb2
from nnservice.v1 import service_pb2 as _service_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OpenBurst(_message.Message):
    __slots__ = ("model", "priority", "previous", "pipelined")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    PIPELINED_FIELD_NUMBER: _ClassVar[int]
    model: str
    priority: _service_pb2.Priority
    previous: int
    pipelined: bool
    def __init__(self, model: _Optional[str] = ..., priority: _Optional[_Union[_service_pb2.Priority, str]] = ..., previous: _Optional[int] = ..., pipelined: _Optional[bool] = ...) -> None: ...

class SideRequest(_message.Message):
    __slots__ = ("register_pool", "release_pool", "open_burst")
    REGISTER_POOL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_POOL_FIELD_NUMBER: _ClassVar[int]
    OPEN_BURST_FIELD_NUMBER: _ClassVar[int]
    register_pool: _service_pb2.Pool
    release_pool: int
    open_burst: OpenBurst
    def __init__(self, register_pool: _Optional[_Union[_service_pb2.Pool, _Mapping]] = ..., release_pool: _Optional[int] = ..., open_burst: _Optional[_Union[OpenBurst, _Mapping]] = ...) -> None: ...

class SideReply(_message.Message):
    __slots__ = ("error", "lease", "id")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    error: _execution_pb2.Error
    lease: _service_pb2.Lease
    id: int
    def __init__(self, error: _Optional[_Union[_execution_pb2.Error, _Mapping]] = ..., lease: _Optional[_Union[_service_pb2.Lease, _Mapping]] = ..., id: _Optional[int] = ...) -> None: ...
