"""Which files of served models have been written to, and not yet closed.

Only inotify tells this of another user's process, or another container's. It hears nothing of a writer on another
machine.
"""

import contextlib
import ctypes
import logging
import os
import select
import struct
import threading

log = logging.getLogger(__name__)

_MODIFY, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _DELETE, _OVERFLOW = 0x2, 0x8, 0x40, 0x80, 0x200, 0x4000
_EXCLUDE_UNLINKED = 0x4000000
_EVENTS = _MODIFY | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _DELETE | _EXCLUDE_UNLINKED
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name that follows

_libc = ctypes.CDLL(None, use_errno=True)


class Writers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._open: set[tuple[int, bytes]] = set()  # a folder's watch, and a name in it
        self._moving = 0  # the cookie of the last rename of an open file

    def is_writing(self, path: str) -> bool:
        """Only writes since the first question about the file's folder are known."""
        folder, name = os.path.split(os.fsencode(os.path.realpath(path)))
        with self._lock:
            if self._fd is None:
                self._start()
            self._read_events()
            return (_libc.inotify_add_watch(self._fd, folder, _EVENTS), name) in self._open

    def _start(self) -> None:
        self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            log.warning("cannot tell which model files are being written: %s", os.strerror(ctypes.get_errno()))
        else:
            threading.Thread(target=self._listen, name="repository", daemon=True).start()

    def _listen(self) -> None:
        """A large copy would overflow the kernel's queue between two polls."""
        poll = select.poll()
        poll.register(self._fd or 0, select.POLLIN)
        while poll.poll():
            with self._lock:
                self._read_events()

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._fd is not None and self._fd >= 0:
                events, at = os.read(self._fd, 1 << 16), 0
                while at < len(events):
                    watch, mask, cookie, length = _EVENT.unpack_from(events, at)
                    at += _EVENT.size + length
                    self._note((watch, events[at - length : at].rstrip(b"\0")), mask, cookie)

    def _note(self, file: tuple[int, bytes], mask: int, cookie: int) -> None:
        if mask & _OVERFLOW:
            self._open.clear()
        elif mask & _MODIFY or (mask & _MOVED_TO and cookie == self._moving):
            self._open.add(file)
        elif file in self._open:
            self._open.remove(file)
            self._moving = cookie or self._moving
