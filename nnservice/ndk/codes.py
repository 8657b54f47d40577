"""The C API's constants, with Android's names and numbers, and the result code of each error."""

import enum

from nnservice import errors

MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES = 128
BYTE_SIZE_OF_CACHE_TOKEN = 32


class Result(enum.IntEnum):
    NO_ERROR = 0
    OUT_OF_MEMORY = 1
    INCOMPLETE = 2
    UNEXPECTED_NULL = 3
    BAD_DATA = 4
    OP_FAILED = 5
    BAD_STATE = 6
    UNMAPPABLE = 7
    OUTPUT_INSUFFICIENT_SIZE = 8
    UNAVAILABLE_DEVICE = 9
    MISSED_DEADLINE_TRANSIENT = 10
    MISSED_DEADLINE_PERSISTENT = 11
    RESOURCE_EXHAUSTED_TRANSIENT = 12
    RESOURCE_EXHAUSTED_PERSISTENT = 13
    DEAD_OBJECT = 14


class Preference(enum.IntEnum):
    LOW_POWER = 0
    FAST_SINGLE_ANSWER = 1
    SUSTAINED_SPEED = 2


class Priority(enum.IntEnum):
    LOW = 90
    MEDIUM = 100
    HIGH = 110
    DEFAULT = MEDIUM


class DeviceType(enum.IntEnum):
    UNKNOWN = 0
    OTHER = 1
    CPU = 2
    GPU = 3
    ACCELERATOR = 4


class Duration(enum.IntEnum):
    DURATION_ON_HARDWARE = 0
    DURATION_IN_DRIVER = 1
    FENCED_DURATION_ON_HARDWARE = 2
    FENCED_DURATION_IN_DRIVER = 3


FEATURE_LEVELS = {1: 27, 2: 28, 3: 29, 4: 30, 5: 31, 6: 1000006, 7: 1000007, 8: 1000008}
FEATURE_LEVEL = FEATURE_LEVELS[8]


class UnexpectedNull(errors.InvalidArgument):
    """A pointer that is needed is NULL."""


class BadState(errors.InvalidArgument):
    """The call is not allowed at this point in the object's life."""


_RESULTS: dict[type, Result] = {
    UnexpectedNull: Result.UNEXPECTED_NULL,
    BadState: Result.BAD_STATE,
    errors.InvalidArgument: Result.BAD_DATA,
    errors.Unsupported: Result.BAD_DATA,
    errors.OutputInsufficientSize: Result.OUTPUT_INSUFFICIENT_SIZE,
    errors.MissedDeadline: Result.MISSED_DEADLINE_TRANSIENT,
    errors.ResourceExhausted: Result.RESOURCE_EXHAUSTED_TRANSIENT,
    errors.Unavailable: Result.UNAVAILABLE_DEVICE,
    errors.PermissionDenied: Result.UNAVAILABLE_DEVICE,
    errors.WorkerLost: Result.DEAD_OBJECT,
    errors.LeaseLost: Result.DEAD_OBJECT,
    MemoryError: Result.OUT_OF_MEMORY,
}


def result_of(error: BaseException) -> Result:
    return next((_RESULTS[kind] for kind in type(error).__mro__ if kind in _RESULTS), Result.OP_FAILED)
