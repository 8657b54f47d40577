from nnservice.v1 import execution_pb2 as _execution_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ByteOrder(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BYTE_ORDER_UNSPECIFIED: _ClassVar[ByteOrder]
    BYTE_ORDER_LITTLE: _ClassVar[ByteOrder]
    BYTE_ORDER_BIG: _ClassVar[ByteOrder]

class Preference(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PREFERENCE_UNSPECIFIED: _ClassVar[Preference]
    PREFERENCE_FAST_SINGLE_ANSWER: _ClassVar[Preference]
    PREFERENCE_SUSTAINED_SPEED: _ClassVar[Preference]
    PREFERENCE_LOW_POWER: _ClassVar[Preference]

class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRIORITY_UNSPECIFIED: _ClassVar[Priority]
    PRIORITY_LOW: _ClassVar[Priority]
    PRIORITY_MEDIUM: _ClassVar[Priority]
    PRIORITY_HIGH: _ClassVar[Priority]
BYTE_ORDER_UNSPECIFIED: ByteOrder
BYTE_ORDER_LITTLE: ByteOrder
BYTE_ORDER_BIG: ByteOrder
PREFERENCE_UNSPECIFIED: Preference
PREFERENCE_FAST_SINGLE_ANSWER: Preference
PREFERENCE_SUSTAINED_SPEED: Preference
PREFERENCE_LOW_POWER: Preference
PRIORITY_UNSPECIFIED: Priority
PRIORITY_LOW: Priority
PRIORITY_MEDIUM: Priority
PRIORITY_HIGH: Priority

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("version", "device_type", "operand_types", "engines", "pool_kinds", "limits")
    class EnginesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    OPERAND_TYPES_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    POOL_KINDS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    version: str
    device_type: str
    operand_types: _containers.RepeatedScalarFieldContainer[str]
    engines: _containers.ScalarMap[str, str]
    pool_kinds: _containers.RepeatedScalarFieldContainer[str]
    limits: _containers.ScalarMap[str, float]
    def __init__(self, version: _Optional[str] = ..., device_type: _Optional[str] = ..., operand_types: _Optional[_Iterable[str]] = ..., engines: _Optional[_Mapping[str, str]] = ..., pool_kinds: _Optional[_Iterable[str]] = ..., limits: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("version", "pid", "ready", "uptime_seconds", "leases", "pools", "pool_bytes", "buffers", "bursts", "workers", "models", "warnings", "streams", "state_bytes")
    class Model(_message.Message):
        __slots__ = ("id", "name", "engine", "bytes", "holders", "worker_pid", "executions", "failure", "warnings")
        ID_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        ENGINE_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        HOLDERS_FIELD_NUMBER: _ClassVar[int]
        WORKER_PID_FIELD_NUMBER: _ClassVar[int]
        EXECUTIONS_FIELD_NUMBER: _ClassVar[int]
        FAILURE_FIELD_NUMBER: _ClassVar[int]
        WARNINGS_FIELD_NUMBER: _ClassVar[int]
        id: str
        name: str
        engine: str
        bytes: int
        holders: int
        worker_pid: int
        executions: int
        failure: str
        warnings: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., engine: _Optional[str] = ..., bytes: _Optional[int] = ..., holders: _Optional[int] = ..., worker_pid: _Optional[int] = ..., executions: _Optional[int] = ..., failure: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    BURSTS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: str
    pid: int
    ready: bool
    uptime_seconds: float
    leases: int
    pools: int
    pool_bytes: int
    buffers: int
    bursts: int
    workers: int
    models: _containers.RepeatedCompositeFieldContainer[Status.Model]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    streams: int
    state_bytes: int
    def __init__(self, version: _Optional[str] = ..., pid: _Optional[int] = ..., ready: _Optional[bool] = ..., uptime_seconds: _Optional[float] = ..., leases: _Optional[int] = ..., pools: _Optional[int] = ..., pool_bytes: _Optional[int] = ..., buffers: _Optional[int] = ..., bursts: _Optional[int] = ..., workers: _Optional[int] = ..., models: _Optional[_Iterable[_Union[Status.Model, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., streams: _Optional[int] = ..., state_bytes: _Optional[int] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("token", "idle_seconds")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    token: str
    idle_seconds: float
    def __init__(self, token: _Optional[str] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("id", "kind", "size", "offset", "read_only", "byte_order")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    BYTE_ORDER_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: str
    size: int
    offset: int
    read_only: bool
    byte_order: ByteOrder
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[str] = ..., size: _Optional[int] = ..., offset: _Optional[int] = ..., read_only: _Optional[bool] = ..., byte_order: _Optional[_Union[ByteOrder, str]] = ...) -> None: ...

class PoolId(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class RegisterPoolRequest(_message.Message):
    __slots__ = ("pool", "path")
    POOL_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    pool: Pool
    path: str
    def __init__(self, pool: _Optional[_Union[Pool, _Mapping]] = ..., path: _Optional[str] = ...) -> None: ...

class ModelOptions(_message.Message):
    __slots__ = ("engine", "device", "precision", "threads", "preference", "max_batch", "signature", "pad", "pad_auto", "tolerance", "batch_delay_ns", "state", "state_auto")
    class PadEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class StateEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    PREFERENCE_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    PAD_AUTO_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    BATCH_DELAY_NS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STATE_AUTO_FIELD_NUMBER: _ClassVar[int]
    engine: str
    device: str
    precision: str
    threads: int
    preference: Preference
    max_batch: int
    signature: str
    pad: _containers.ScalarMap[str, float]
    pad_auto: bool
    tolerance: float
    batch_delay_ns: int
    state: _containers.ScalarMap[str, str]
    state_auto: bool
    def __init__(self, engine: _Optional[str] = ..., device: _Optional[str] = ..., precision: _Optional[str] = ..., threads: _Optional[int] = ..., preference: _Optional[_Union[Preference, str]] = ..., max_batch: _Optional[int] = ..., signature: _Optional[str] = ..., pad: _Optional[_Mapping[str, float]] = ..., pad_auto: _Optional[bool] = ..., tolerance: _Optional[float] = ..., batch_delay_ns: _Optional[int] = ..., state: _Optional[_Mapping[str, str]] = ..., state_auto: _Optional[bool] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("options", "priority", "cache_token", "total_size", "name", "inspect", "file", "data", "location", "last")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    options: ModelOptions
    priority: Priority
    cache_token: bytes
    total_size: int
    name: str
    inspect: InspectOptions
    file: str
    data: bytes
    location: _execution_pb2.Location
    last: bool
    def __init__(self, options: _Optional[_Union[ModelOptions, _Mapping]] = ..., priority: _Optional[_Union[Priority, str]] = ..., cache_token: _Optional[bytes] = ..., total_size: _Optional[int] = ..., name: _Optional[str] = ..., inspect: _Optional[_Union[InspectOptions, _Mapping]] = ..., file: _Optional[str] = ..., data: _Optional[bytes] = ..., location: _Optional[_Union[_execution_pb2.Location, _Mapping]] = ..., last: _Optional[bool] = ...) -> None: ...

class InspectOptions(_message.Message):
    __slots__ = ("optimized", "profiled_runs")
    OPTIMIZED_FIELD_NUMBER: _ClassVar[int]
    PROFILED_RUNS_FIELD_NUMBER: _ClassVar[int]
    optimized: bool
    profiled_runs: int
    def __init__(self, optimized: _Optional[bool] = ..., profiled_runs: _Optional[int] = ...) -> None: ...

class Inspection(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: bytes
    def __init__(self, json: _Optional[bytes] = ...) -> None: ...

class PrepareFromCacheRequest(_message.Message):
    __slots__ = ("cache_token", "priority")
    CACHE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    cache_token: bytes
    priority: Priority
    def __init__(self, cache_token: _Optional[bytes] = ..., priority: _Optional[_Union[Priority, str]] = ...) -> None: ...

class ModelId(_message.Message):
    __slots__ = ("id", "version")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    id: str
    version: str
    def __init__(self, id: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ("name", "type", "shape", "extent_names", "unknown_rank", "optional", "scale", "zero_point", "aliases")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    EXTENT_NAMES_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    ZERO_POINT_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: _execution_pb2.ElementType
    shape: _containers.RepeatedScalarFieldContainer[int]
    extent_names: _containers.RepeatedScalarFieldContainer[str]
    unknown_rank: bool
    optional: bool
    scale: float
    zero_point: int
    aliases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., type: _Optional[_Union[_execution_pb2.ElementType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., extent_names: _Optional[_Iterable[str]] = ..., unknown_rank: _Optional[bool] = ..., optional: _Optional[bool] = ..., scale: _Optional[float] = ..., zero_point: _Optional[int] = ..., aliases: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelMetadata(_message.Message):
    __slots__ = ("producer", "graph_name", "domain", "description", "graph_description", "version", "properties", "labels")
    class PropertiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Labels
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Labels, _Mapping]] = ...) -> None: ...
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    GRAPH_NAME_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    producer: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    properties: _containers.ScalarMap[str, str]
    labels: _containers.MessageMap[str, Labels]
    def __init__(self, producer: _Optional[str] = ..., graph_name: _Optional[str] = ..., domain: _Optional[str] = ..., description: _Optional[str] = ..., graph_description: _Optional[str] = ..., version: _Optional[int] = ..., properties: _Optional[_Mapping[str, str]] = ..., labels: _Optional[_Mapping[str, Labels]] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("names", "numbers")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, names: _Optional[_Iterable[str]] = ..., numbers: _Optional[_Iterable[int]] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("id", "inputs", "outputs", "engine", "engine_reason", "options", "from_cache", "warnings", "metadata", "precision", "state", "variables", "hidden_state")
    ID_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_REASON_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FROM_CACHE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATE_FIELD_NUMBER: _ClassVar[int]
    id: str
    inputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    engine: str
    engine_reason: str
    options: ModelOptions
    from_cache: bool
    warnings: _containers.RepeatedScalarFieldContainer[str]
    metadata: ModelMetadata
    precision: str
    state: _containers.RepeatedCompositeFieldContainer[StatePair]
    variables: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    hidden_state: str
    def __init__(self, id: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., engine: _Optional[str] = ..., engine_reason: _Optional[str] = ..., options: _Optional[_Union[ModelOptions, _Mapping]] = ..., from_cache: _Optional[bool] = ..., warnings: _Optional[_Iterable[str]] = ..., metadata: _Optional[_Union[ModelMetadata, _Mapping]] = ..., precision: _Optional[str] = ..., state: _Optional[_Iterable[_Union[StatePair, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., hidden_state: _Optional[str] = ...) -> None: ...

class StatePair(_message.Message):
    __slots__ = ("input", "output", "initial_shape", "needs_initial")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    INITIAL_SHAPE_FIELD_NUMBER: _ClassVar[int]
    NEEDS_INITIAL_FIELD_NUMBER: _ClassVar[int]
    input: str
    output: str
    initial_shape: _containers.RepeatedScalarFieldContainer[int]
    needs_initial: bool
    def __init__(self, input: _Optional[str] = ..., output: _Optional[str] = ..., initial_shape: _Optional[_Iterable[int]] = ..., needs_initial: _Optional[bool] = ...) -> None: ...

class SupportedOperations(_message.Message):
    __slots__ = ("operations",)
    class Answer(_message.Message):
        __slots__ = ("operation", "supported", "reason")
        OPERATION_FIELD_NUMBER: _ClassVar[int]
        SUPPORTED_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        operation: str
        supported: bool
        reason: str
        def __init__(self, operation: _Optional[str] = ..., supported: _Optional[bool] = ..., reason: _Optional[str] = ...) -> None: ...
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    operations: _containers.RepeatedCompositeFieldContainer[SupportedOperations.Answer]
    def __init__(self, operations: _Optional[_Iterable[_Union[SupportedOperations.Answer, _Mapping]]] = ...) -> None: ...

class ExecuteRequest(_message.Message):
    __slots__ = ("model", "inputs", "outputs", "control", "priority")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.RepeatedCompositeFieldContainer[_execution_pb2.Argument]
    outputs: _containers.RepeatedCompositeFieldContainer[_execution_pb2.Argument]
    control: _execution_pb2.Control
    priority: Priority
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_execution_pb2.Argument, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[_execution_pb2.Argument, _Mapping]]] = ..., control: _Optional[_Union[_execution_pb2.Control, _Mapping]] = ..., priority: _Optional[_Union[Priority, str]] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("execute", "data", "prepare")
    EXECUTE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    execute: ExecuteRequest
    data: bytes
    prepare: PrepareRequest
    def __init__(self, execute: _Optional[_Union[ExecuteRequest, _Mapping]] = ..., data: _Optional[bytes] = ..., prepare: _Optional[_Union[PrepareRequest, _Mapping]] = ...) -> None: ...

class StreamReply(_message.Message):
    __slots__ = ("result", "data", "model")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    result: _execution_pb2.Result
    data: bytes
    model: ModelInfo
    def __init__(self, result: _Optional[_Union[_execution_pb2.Result, _Mapping]] = ..., data: _Optional[bytes] = ..., model: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class StreamInfo(_message.Message):
    __slots__ = ("id", "model")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: ModelInfo
    def __init__(self, id: _Optional[str] = ..., model: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class StreamId(_message.Message):
    __slots__ = ("id", "after")
    ID_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    id: str
    after: int
    def __init__(self, id: _Optional[str] = ..., after: _Optional[int] = ...) -> None: ...

class StateChunk(_message.Message):
    __slots__ = ("stream", "name", "shape", "data")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    stream: str
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, stream: _Optional[str] = ..., name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ReserveStateRequest(_message.Message):
    __slots__ = ("stream", "size")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    stream: str
    size: int
    def __init__(self, stream: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("roles", "shape")
    class Role(_message.Message):
        __slots__ = ("model", "name", "output")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_FIELD_NUMBER: _ClassVar[int]
        model: str
        name: str
        output: bool
        def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., output: _Optional[bool] = ...) -> None: ...
    ROLES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    roles: _containers.RepeatedCompositeFieldContainer[AllocateRequest.Role]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, roles: _Optional[_Iterable[_Union[AllocateRequest.Role, _Mapping]]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class BufferInfo(_message.Message):
    __slots__ = ("id", "type", "shape")
    ID_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    id: int
    type: _execution_pb2.ElementType
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., type: _Optional[_Union[_execution_pb2.ElementType, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class BufferChunk(_message.Message):
    __slots__ = ("id", "data")
    ID_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    id: int
    data: bytes
    def __init__(self, id: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
