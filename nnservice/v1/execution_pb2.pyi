from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ElementType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ELEMENT_TYPE_UNSPECIFIED: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT32: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT8: _ClassVar[ElementType]
    ELEMENT_TYPE_INT8: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT16: _ClassVar[ElementType]
    ELEMENT_TYPE_INT16: _ClassVar[ElementType]
    ELEMENT_TYPE_INT32: _ClassVar[ElementType]
    ELEMENT_TYPE_INT64: _ClassVar[ElementType]
    ELEMENT_TYPE_STRING: _ClassVar[ElementType]
    ELEMENT_TYPE_BOOL: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT16: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT64: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT32: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT64: _ClassVar[ElementType]
    ELEMENT_TYPE_COMPLEX64: _ClassVar[ElementType]
    ELEMENT_TYPE_COMPLEX128: _ClassVar[ElementType]
    ELEMENT_TYPE_BFLOAT16: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT8_E4M3FN: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT8_E4M3FNUZ: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT8_E5M2: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT8_E5M2FNUZ: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT4: _ClassVar[ElementType]
    ELEMENT_TYPE_INT4: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT4_E2M1FN: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT8_E8M0FNU: _ClassVar[ElementType]
    ELEMENT_TYPE_UINT2: _ClassVar[ElementType]
    ELEMENT_TYPE_INT2: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT6_E2M3FN: _ClassVar[ElementType]
    ELEMENT_TYPE_FLOAT6_E3M2FN: _ClassVar[ElementType]
ELEMENT_TYPE_UNSPECIFIED: ElementType
ELEMENT_TYPE_FLOAT32: ElementType
ELEMENT_TYPE_UINT8: ElementType
ELEMENT_TYPE_INT8: ElementType
ELEMENT_TYPE_UINT16: ElementType
ELEMENT_TYPE_INT16: ElementType
ELEMENT_TYPE_INT32: ElementType
ELEMENT_TYPE_INT64: ElementType
ELEMENT_TYPE_STRING: ElementType
ELEMENT_TYPE_BOOL: ElementType
ELEMENT_TYPE_FLOAT16: ElementType
ELEMENT_TYPE_FLOAT64: ElementType
ELEMENT_TYPE_UINT32: ElementType
ELEMENT_TYPE_UINT64: ElementType
ELEMENT_TYPE_COMPLEX64: ElementType
ELEMENT_TYPE_COMPLEX128: ElementType
ELEMENT_TYPE_BFLOAT16: ElementType
ELEMENT_TYPE_FLOAT8_E4M3FN: ElementType
ELEMENT_TYPE_FLOAT8_E4M3FNUZ: ElementType
ELEMENT_TYPE_FLOAT8_E5M2: ElementType
ELEMENT_TYPE_FLOAT8_E5M2FNUZ: ElementType
ELEMENT_TYPE_UINT4: ElementType
ELEMENT_TYPE_INT4: ElementType
ELEMENT_TYPE_FLOAT4_E2M1FN: ElementType
ELEMENT_TYPE_FLOAT8_E8M0FNU: ElementType
ELEMENT_TYPE_UINT2: ElementType
ELEMENT_TYPE_INT2: ElementType
ELEMENT_TYPE_FLOAT6_E2M3FN: ElementType
ELEMENT_TYPE_FLOAT6_E3M2FN: ElementType

class Error(_message.Message):
    __slots__ = ("kind", "message", "files")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Error.Kind]
        KIND_INVALID_ARGUMENT: _ClassVar[Error.Kind]
        KIND_INVALID_MODEL: _ClassVar[Error.Kind]
        KIND_MISSING_FILES: _ClassVar[Error.Kind]
        KIND_UNSUPPORTED: _ClassVar[Error.Kind]
        KIND_NOT_FOUND: _ClassVar[Error.Kind]
        KIND_LEASE_LOST: _ClassVar[Error.Kind]
        KIND_PERMISSION_DENIED: _ClassVar[Error.Kind]
        KIND_RESOURCE_EXHAUSTED: _ClassVar[Error.Kind]
        KIND_MISSED_DEADLINE: _ClassVar[Error.Kind]
        KIND_CANCELLED: _ClassVar[Error.Kind]
        KIND_OUTPUT_INSUFFICIENT_SIZE: _ClassVar[Error.Kind]
        KIND_WORKER_LOST: _ClassVar[Error.Kind]
        KIND_UNAVAILABLE: _ClassVar[Error.Kind]
        KIND_UNKNOWN_MODEL: _ClassVar[Error.Kind]
    KIND_UNSPECIFIED: Error.Kind
    KIND_INVALID_ARGUMENT: Error.Kind
    KIND_INVALID_MODEL: Error.Kind
    KIND_MISSING_FILES: Error.Kind
    KIND_UNSUPPORTED: Error.Kind
    KIND_NOT_FOUND: Error.Kind
    KIND_LEASE_LOST: Error.Kind
    KIND_PERMISSION_DENIED: Error.Kind
    KIND_RESOURCE_EXHAUSTED: Error.Kind
    KIND_MISSED_DEADLINE: Error.Kind
    KIND_CANCELLED: Error.Kind
    KIND_OUTPUT_INSUFFICIENT_SIZE: Error.Kind
    KIND_WORKER_LOST: Error.Kind
    KIND_UNAVAILABLE: Error.Kind
    KIND_UNKNOWN_MODEL: Error.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    kind: Error.Kind
    message: str
    files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[_Union[Error.Kind, str]] = ..., message: _Optional[str] = ..., files: _Optional[_Iterable[str]] = ...) -> None: ...

class Location(_message.Message):
    __slots__ = ("pool", "offset", "length")
    POOL_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    pool: int
    offset: int
    length: int
    def __init__(self, pool: _Optional[int] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Conversion(_message.Message):
    __slots__ = ("mode", "scale", "bias")
    MODE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    mode: str
    scale: float
    bias: float
    def __init__(self, mode: _Optional[str] = ..., scale: _Optional[float] = ..., bias: _Optional[float] = ...) -> None: ...

class Argument(_message.Message):
    __slots__ = ("location", "data", "streamed", "type", "shape", "conversion", "name")
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CONVERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    location: Location
    data: bytes
    streamed: int
    type: ElementType
    shape: _containers.RepeatedScalarFieldContainer[int]
    conversion: Conversion
    name: str
    def __init__(self, location: _Optional[_Union[Location, _Mapping]] = ..., data: _Optional[bytes] = ..., streamed: _Optional[int] = ..., type: _Optional[_Union[ElementType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., conversion: _Optional[_Union[Conversion, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class Control(_message.Message):
    __slots__ = ("timeout_ns", "loop_timeout_ns", "measure", "bind_only", "alone", "fenced", "deliver", "nice", "queue_timeout_ns", "max_queue", "step")
    TIMEOUT_NS_FIELD_NUMBER: _ClassVar[int]
    LOOP_TIMEOUT_NS_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    BIND_ONLY_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    FENCED_FIELD_NUMBER: _ClassVar[int]
    DELIVER_FIELD_NUMBER: _ClassVar[int]
    NICE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_TIMEOUT_NS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    timeout_ns: int
    loop_timeout_ns: int
    measure: bool
    bind_only: bool
    alone: bool
    fenced: bool
    deliver: bool
    nice: int
    queue_timeout_ns: int
    max_queue: int
    step: Step
    def __init__(self, timeout_ns: _Optional[int] = ..., loop_timeout_ns: _Optional[int] = ..., measure: _Optional[bool] = ..., bind_only: _Optional[bool] = ..., alone: _Optional[bool] = ..., fenced: _Optional[bool] = ..., deliver: _Optional[bool] = ..., nice: _Optional[int] = ..., queue_timeout_ns: _Optional[int] = ..., max_queue: _Optional[int] = ..., step: _Optional[_Union[Step, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("stream", "number", "after")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    stream: str
    number: int
    after: int
    def __init__(self, stream: _Optional[str] = ..., number: _Optional[int] = ..., after: _Optional[int] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ("inputs", "outputs", "control", "doorbell", "collect", "keep_results")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    DOORBELL_FIELD_NUMBER: _ClassVar[int]
    COLLECT_FIELD_NUMBER: _ClassVar[int]
    KEEP_RESULTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Argument]
    outputs: _containers.RepeatedCompositeFieldContainer[Argument]
    control: Control
    doorbell: Location
    collect: int
    keep_results: bool
    def __init__(self, inputs: _Optional[_Iterable[_Union[Argument, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Argument, _Mapping]]] = ..., control: _Optional[_Union[Control, _Mapping]] = ..., doorbell: _Optional[_Union[Location, _Mapping]] = ..., collect: _Optional[int] = ..., keep_results: _Optional[bool] = ...) -> None: ...

class Executions(_message.Message):
    __slots__ = ("id", "execution", "control", "cancel")
    class ControlEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Control
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Control, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    id: _containers.RepeatedScalarFieldContainer[int]
    execution: _containers.RepeatedScalarFieldContainer[bytes]
    control: _containers.MessageMap[int, Control]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[_Iterable[int]] = ..., execution: _Optional[_Iterable[bytes]] = ..., control: _Optional[_Mapping[int, Control]] = ..., cancel: _Optional[_Iterable[int]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("shape", "type", "length", "insufficient", "data", "name")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    INSUFFICIENT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    type: ElementType
    length: int
    insufficient: bool
    data: bytes
    name: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., type: _Optional[_Union[ElementType, str]] = ..., length: _Optional[int] = ..., insufficient: _Optional[bool] = ..., data: _Optional[bytes] = ..., name: _Optional[str] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("driver_ns", "engine_ns", "queue_ns", "conversion_ns", "batch_rows")
    DRIVER_NS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_NS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_NS_FIELD_NUMBER: _ClassVar[int]
    CONVERSION_NS_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    driver_ns: int
    engine_ns: int
    queue_ns: int
    conversion_ns: int
    batch_rows: int
    def __init__(self, driver_ns: _Optional[int] = ..., engine_ns: _Optional[int] = ..., queue_ns: _Optional[int] = ..., conversion_ns: _Optional[int] = ..., batch_rows: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("error", "outputs", "timing", "burst", "took_every_core")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    BURST_FIELD_NUMBER: _ClassVar[int]
    TOOK_EVERY_CORE_FIELD_NUMBER: _ClassVar[int]
    error: Error
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    timing: Timing
    burst: int
    took_every_core: bool
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., burst: _Optional[int] = ..., took_every_core: _Optional[bool] = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ("id", "result", "queue_ns", "engine_ns", "closing")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    QUEUE_NS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_NS_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    id: _containers.RepeatedScalarFieldContainer[int]
    result: _containers.RepeatedScalarFieldContainer[bytes]
    queue_ns: _containers.RepeatedScalarFieldContainer[int]
    engine_ns: _containers.RepeatedScalarFieldContainer[int]
    closing: bool
    def __init__(self, id: _Optional[_Iterable[int]] = ..., result: _Optional[_Iterable[bytes]] = ..., queue_ns: _Optional[_Iterable[int]] = ..., engine_ns: _Optional[_Iterable[int]] = ..., closing: _Optional[bool] = ...) -> None: ...
