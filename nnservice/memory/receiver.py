"""Waiting for the next packet of a burst channel: poll while that pays, and sleep when it does not.

Waking a sleeping process costs several times a small model's run, so polling wins on an idle machine. On a busy
one, each `sched_yield` gives away a whole time slice, and polling loses by far more.
"""

import select
import socket
from os import sched_yield
from threading import get_ident
from time import monotonic_ns

from nnservice.memory.packets import MAX_PACKET

_SHORTEST_POLL = 60_000
_LONGEST_POLL = 600_000  # past this, waking up is a small part of the wait
_LOST_CORE = 400_000  # a yield that takes this long ran someone else
_SHORTEST_REST = 2_000_000
_LONGEST_REST = 1_000_000_000

_last_thread = 0


class Receiver:
    def __init__(self, channel: socket.socket, polls: bool) -> None:
        self._recv = channel.recv
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        self.ready = poller.poll
        self._window = _SHORTEST_POLL
        self._rest = _SHORTEST_REST
        self._resume = 0 if polls else 1 << 63

    def poll(self, briefly: bool = False) -> bool:
        """Whether a packet came within the time that polling is worth now."""
        global _last_thread
        thread, other = get_ident(), _last_thread
        _last_thread = thread
        now = monotonic_ns()
        # Threads that take turns would only fight for the interpreter's lock.
        if thread != other or now < self._resume:
            return False
        ready, end = self.ready, now + (_SHORTEST_POLL if briefly else self._window)
        while now < end:
            if ready(0):
                return True
            before = now
            sched_yield()
            now = monotonic_ns()
            if now - before > _LOST_CORE:
                # One loss may be chance. Losses that follow each other's rests mean a busy machine.
                again = now - self._resume < 4 * self._rest + 10 * _SHORTEST_REST
                self._rest = min(4 * self._rest, _LONGEST_REST) if again else _SHORTEST_REST
                self._resume = now + self._rest
                break
        return False

    def receive(self) -> bytes:
        """The next packet, or nothing at the end. The kernel closes any descriptors that came with it."""
        start = monotonic_ns()
        try:
            if self.poll():
                return self._recv(MAX_PACKET)
            packet = self._recv(MAX_PACKET)
        except ConnectionError:
            return b""
        waited = monotonic_ns() - start
        if waited < _LONGEST_POLL:
            self._window = min(_SHORTEST_POLL + 2 * waited, _LONGEST_POLL)
        else:
            self._window //= 2
        return packet
