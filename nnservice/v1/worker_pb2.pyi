from nnservice.v1 import execution_pb2 as _execution_pb2
from nnservice.v1 import service_pb2 as _service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ForkRequest(_message.Message):
    __slots__ = ("fork", "reap")
    FORK_FIELD_NUMBER: _ClassVar[int]
    REAP_FIELD_NUMBER: _ClassVar[int]
    fork: bool
    reap: int
    def __init__(self, fork: _Optional[bool] = ..., reap: _Optional[int] = ...) -> None: ...

class ForkReply(_message.Message):
    __slots__ = ("ready", "pid", "exit_code", "error", "warnings")
    READY_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ready: _service_pb2.Capabilities
    pid: int
    exit_code: int
    error: _execution_pb2.Error
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ready: _Optional[_Union[_service_pb2.Capabilities, _Mapping]] = ..., pid: _Optional[int] = ..., exit_code: _Optional[int] = ..., error: _Optional[_Union[_execution_pb2.Error, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("purpose", "options", "inspect", "cores", "max_queue", "max_tensor_bytes", "max_memory_bytes", "max_execution_seconds", "slow_seconds")
    class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PURPOSE_SOURCE: _ClassVar[Load.Purpose]
        PURPOSE_COMPILED: _ClassVar[Load.Purpose]
        PURPOSE_SUPPORTED_OPERATIONS: _ClassVar[Load.Purpose]
        PURPOSE_INSPECTION: _ClassVar[Load.Purpose]
    PURPOSE_SOURCE: Load.Purpose
    PURPOSE_COMPILED: Load.Purpose
    PURPOSE_SUPPORTED_OPERATIONS: Load.Purpose
    PURPOSE_INSPECTION: Load.Purpose
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_FIELD_NUMBER: _ClassVar[int]
    MAX_TENSOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_EXECUTION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SLOW_SECONDS_FIELD_NUMBER: _ClassVar[int]
    purpose: Load.Purpose
    options: _service_pb2.ModelOptions
    inspect: _service_pb2.InspectOptions
    cores: int
    max_queue: int
    max_tensor_bytes: int
    max_memory_bytes: int
    max_execution_seconds: float
    slow_seconds: float
    def __init__(self, purpose: _Optional[_Union[Load.Purpose, str]] = ..., options: _Optional[_Union[_service_pb2.ModelOptions, _Mapping]] = ..., inspect: _Optional[_Union[_service_pb2.InspectOptions, _Mapping]] = ..., cores: _Optional[int] = ..., max_queue: _Optional[int] = ..., max_tensor_bytes: _Optional[int] = ..., max_memory_bytes: _Optional[int] = ..., max_execution_seconds: _Optional[float] = ..., slow_seconds: _Optional[float] = ...) -> None: ...

class Burst(_message.Message):
    __slots__ = ("id", "lease", "nice", "relayed", "pipelined")
    ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    NICE_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    PIPELINED_FIELD_NUMBER: _ClassVar[int]
    id: int
    lease: int
    nice: int
    relayed: bool
    pipelined: bool
    def __init__(self, id: _Optional[int] = ..., lease: _Optional[int] = ..., nice: _Optional[int] = ..., relayed: _Optional[bool] = ..., pipelined: _Optional[bool] = ...) -> None: ...

class PoolKey(_message.Message):
    __slots__ = ("lease", "pool")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    lease: int
    pool: int
    def __init__(self, lease: _Optional[int] = ..., pool: _Optional[int] = ...) -> None: ...

class Attachment(_message.Message):
    __slots__ = ("key", "pool", "buffer")
    class Buffer(_message.Message):
        __slots__ = ("type", "shape", "inputs", "outputs")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        type: _execution_pb2.ElementType
        shape: _containers.RepeatedScalarFieldContainer[int]
        inputs: _containers.RepeatedScalarFieldContainer[str]
        outputs: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, type: _Optional[_Union[_execution_pb2.ElementType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    key: PoolKey
    pool: _service_pb2.Pool
    buffer: Attachment.Buffer
    def __init__(self, key: _Optional[_Union[PoolKey, _Mapping]] = ..., pool: _Optional[_Union[_service_pb2.Pool, _Mapping]] = ..., buffer: _Optional[_Union[Attachment.Buffer, _Mapping]] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ("crowded",)
    CROWDED_FIELD_NUMBER: _ClassVar[int]
    crowded: bool
    def __init__(self, crowded: _Optional[bool] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("add_file", "load", "open_burst", "renice", "close_burst", "attach", "detach", "ping", "export", "drain")
    ADD_FILE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    OPEN_BURST_FIELD_NUMBER: _ClassVar[int]
    RENICE_FIELD_NUMBER: _ClassVar[int]
    CLOSE_BURST_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    DETACH_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    EXPORT_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    add_file: str
    load: Load
    open_burst: Burst
    renice: Burst
    close_burst: int
    attach: Attachment
    detach: PoolKey
    ping: Ping
    export: bool
    drain: bool
    def __init__(self, add_file: _Optional[str] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., open_burst: _Optional[_Union[Burst, _Mapping]] = ..., renice: _Optional[_Union[Burst, _Mapping]] = ..., close_burst: _Optional[int] = ..., attach: _Optional[_Union[Attachment, _Mapping]] = ..., detach: _Optional[_Union[PoolKey, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., export: _Optional[bool] = ..., drain: _Optional[bool] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("loaded", "failed", "need_pool", "burst_closed", "exported", "notable")
    class Export(_message.Message):
        __slots__ = ("files",)
        FILES_FIELD_NUMBER: _ClassVar[int]
        files: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, files: _Optional[_Iterable[str]] = ...) -> None: ...
    class Notable(_message.Message):
        __slots__ = ("burst", "error", "timing")
        BURST_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        TIMING_FIELD_NUMBER: _ClassVar[int]
        burst: int
        error: _execution_pb2.Error
        timing: _execution_pb2.Timing
        def __init__(self, burst: _Optional[int] = ..., error: _Optional[_Union[_execution_pb2.Error, _Mapping]] = ..., timing: _Optional[_Union[_execution_pb2.Timing, _Mapping]] = ...) -> None: ...
    LOADED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    NEED_POOL_FIELD_NUMBER: _ClassVar[int]
    BURST_CLOSED_FIELD_NUMBER: _ClassVar[int]
    EXPORTED_FIELD_NUMBER: _ClassVar[int]
    NOTABLE_FIELD_NUMBER: _ClassVar[int]
    loaded: bool
    failed: _execution_pb2.Error
    need_pool: PoolKey
    burst_closed: int
    exported: Report.Export
    notable: Report.Notable
    def __init__(self, loaded: _Optional[bool] = ..., failed: _Optional[_Union[_execution_pb2.Error, _Mapping]] = ..., need_pool: _Optional[_Union[PoolKey, _Mapping]] = ..., burst_closed: _Optional[int] = ..., exported: _Optional[_Union[Report.Export, _Mapping]] = ..., notable: _Optional[_Union[Report.Notable, _Mapping]] = ...) -> None: ...
