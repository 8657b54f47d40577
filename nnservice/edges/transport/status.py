"""From our error classes to the status codes of gRPC and HTTP."""

import enum
import logging
from collections.abc import Mapping

from nnservice import errors

log = logging.getLogger(__name__)


class Code(enum.IntEnum):
    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class Unauthenticated(errors.PermissionDenied):
    """The request has no credential that the daemon accepts."""


class TooLarge(errors.ResourceExhausted):
    """The request is larger than the daemon takes, and would be refused again."""


class TooSlow(errors.MissedDeadline):
    """The request stopped arriving."""


class BrokenFraming(errors.Error):
    """The bytes of a call are not gRPC messages. gRPC reports that as an internal error."""


_STATUSES: Mapping[type, tuple[Code, int]] = {
    Unauthenticated: (Code.UNAUTHENTICATED, 401),
    TooLarge: (Code.RESOURCE_EXHAUSTED, 413),
    TooSlow: (Code.DEADLINE_EXCEEDED, 408),
    errors.AlreadyExists: (Code.ALREADY_EXISTS, 409),
    errors.InvalidArgument: (Code.INVALID_ARGUMENT, 400),
    errors.Unsupported: (Code.UNIMPLEMENTED, 501),
    errors.LeaseLost: (Code.FAILED_PRECONDITION, 400),
    errors.NotFound: (Code.NOT_FOUND, 404),
    errors.PermissionDenied: (Code.PERMISSION_DENIED, 403),
    errors.ResourceExhausted: (Code.RESOURCE_EXHAUSTED, 429),
    MemoryError: (Code.RESOURCE_EXHAUSTED, 429),
    errors.MissedDeadline: (Code.DEADLINE_EXCEEDED, 504),
    errors.Cancelled: (Code.CANCELLED, 499),
    errors.OutputInsufficientSize: (Code.OUT_OF_RANGE, 400),
    errors.Unavailable: (Code.UNAVAILABLE, 503),
    BaseException: (Code.INTERNAL, 500),
}


def status_of(error: BaseException, method: str) -> tuple[Code, int]:
    """The gRPC code and the HTTP status. An error that is not one of ours is a bug, and is logged."""
    if not isinstance(error, errors.Error | MemoryError):
        log.error("%s failed", method, exc_info=error)
    return next(_STATUSES[base] for base in type(error).__mro__ if base in _STATUSES)
