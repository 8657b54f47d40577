"""The worker's end of a burst channel. A request is a packet, or a ring of the last packet's doorbell."""

import socket
from typing import Protocol

from nnservice.channel.doorbell import COLLECT_TAG, RING, STATE
from nnservice.channel.receiver import Receiver
from nnservice.v1 import execution_pb2 as pb

_NEVER_BLOCK = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_LAST_RING = (1 << 64) - 1


class Answerer(Protocol):
    took_every_core: bool
    """For the last answer. Then the client needs this core, since the engine's threads still hold the others."""

    def answer(self, message: bytes) -> bytes: ...

    def doorbell(self, message: bytes) -> memoryview | None: ...


class Responder:
    def __init__(self, channel: socket.socket, polls: bool, answerer: Answerer) -> None:
        self._send, self._receiver = channel.send, Receiver(channel, polls, moves=True)
        self._answerer, self._answer, self._doorbell_of = answerer, answerer.answer, answerer.doorbell
        self._request = self._reply = b""
        self._ring = 0  # the one that `_reply` answers

    def serve(self, greeting: bytes) -> None:
        """Until the peer closes the channel, sends nonsense, or stops reading its replies."""
        self._send(greeting, _NEVER_BLOCK)
        polled = False
        while packet := self._receiver.receive(polled):
            if packet[0] != COLLECT_TAG or not self._request:
                self._request, self._reply, self._ring = packet, self._answer(packet), 0
            elif pb.Execution.FromString(packet).collect != self._ring:
                self._reply = self._answer(self._request)
            if polled := self._answerer.took_every_core:
                self._send(self._reply, _NEVER_BLOCK)
            else:
                polled = self._reply_and_watch()

    def _reply_and_watch(self) -> bool:
        """Whether it has polled for the next request already."""
        request, reply, poll, answer = self._request, self._reply, self._receiver.poll, self._answer
        bell = self._doorbell_of(request)
        if bell is None or (ring := bell[RING]) == _LAST_RING or not self._receiver.polling:
            self._send(reply, _NEVER_BLOCK)
            return False
        bell[STATE] = ring + 1
        try:
            self._send(reply, _NEVER_BLOCK)
            while poll(False, bell, RING, ring) and ring + 1 == bell[RING] != _LAST_RING:
                if self._doorbell_of(request) is not bell:  # the channel is closing, and its successor may have it
                    break
                ring += 1
                self._reply = answer(request)
                if self._reply != reply:
                    break
                bell[STATE] = ring + 1
            return True
        finally:
            bell[STATE], self._ring = 0, ring
