"""Running out of descriptors or memory is a limit that was reached, and no fault of the daemon's."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnservice.memory.pool import SHORTAGES, storage_error


def shortage_or(error: Exception) -> Exception:
    """ResourceExhausted for an OSError that means a shortage, and any other error as it is."""
    is_shortage = isinstance(error, OSError) and error.errno in SHORTAGES
    return storage_error("serve the request", error) if is_shortage else error  # type: ignore[arg-type]


@contextmanager
def shortages_reported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise shortage_or(error) from None
