"""Every failure that nnservice reports. The class says whose fault it is; the text says where, what and why."""

from collections.abc import Sequence


class Error(Exception):
    """The base of all our errors. Raised as it is, it means that an engine failed while it ran."""


class InvalidArgument(Error):
    """The caller's request is wrong, and will stay wrong if repeated."""


class InvalidModel(InvalidArgument):
    """The model is damaged or breaks a rule of its format."""


class MissingFiles(InvalidModel):
    """The model refers to files that were not sent with it."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)


class AlreadyExists(InvalidArgument):
    """A name is taken. Only foreign protocols have names that clients choose."""


class Unsupported(Error):
    """Legal, but beyond this daemon: a missing engine, device or operation."""


class NotFound(Error):
    """No such pool, buffer or cache entry, or it is another client's."""


class UnknownModel(NotFound):
    """The daemon has no model of that id or name. For an id, the remedy is to prepare it again."""


class LeaseLost(NotFound):
    """The lease is unknown here: it expired, the daemon restarted, or another replica holds it."""


class PermissionDenied(Error):
    """The caller may not do this."""


class ResourceExhausted(Error):
    """A limit on size, count, memory or queue length was reached."""


class MissedDeadline(Error):
    """The deadline or the loop timeout passed first."""


class Cancelled(Error):
    """The caller withdrew the request."""


class OutputInsufficientSize(Error):
    """An output did not fit its buffer. `shapes` has every output's true shape, and `short` names those too big."""

    def __init__(self, message: str, shapes: dict[str, tuple[int, ...]] | None = None, short: Sequence[str] = ()):
        super().__init__(message)
        self.shapes = shapes or {}
        self.short = tuple(short)


class WorkerLost(Error):
    """The process that ran the model died, and died again when the request was repeated alone."""


class Unavailable(Error):
    """The daemon cannot be reached, or is shutting down."""
