"""The threads on which gRPC calls run."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Job = tuple[Future[Any], Callable[[], Any]]


class Threads(ThreadPoolExecutor):
    """A call goes to the thread that was busy last, whose stack is warm and whose lanes may poll.

    The others stay idle, and so end. The base class, which gRPC asks for, would keep them all and use them in turn.
    """

    def __init__(self, limit: int, idle_seconds: float = 60) -> None:
        super().__init__(limit)
        self._room, self._idle_seconds = limit, idle_seconds
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[Job]] = []
        self._waiting = deque[Job]()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        job: Job = Future(), partial(function, *args, **kwargs)
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
                return job[0]
            self._waiting.append(job)
            if not self._room:
                return job[0]
            self._room -= 1
        try:
            threading.Thread(target=self._work, name="grpc", daemon=True).start()
        except RuntimeError:  # the system allows no more; raising would end gRPC's one dispatching thread
            with self._lock:
                self._room += 1
        return job[0]

    def _work(self) -> None:
        inbox = SimpleQueue[Job]()
        while _run(self._next(inbox)):
            pass

    def _next(self, inbox: SimpleQueue[Job]) -> Job | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._idle.append(inbox)
        try:
            return inbox.get(timeout=self._idle_seconds)
        except Empty:
            with self._lock:
                if not inbox.empty():
                    return inbox.get()
                self._idle.remove(inbox)
                self._room += 1
                return None


def _run(job: Job | None) -> bool:
    if job and job[0].set_running_or_notify_cancel():
        try:
            job[0].set_result(job[1]())
        except BaseException as error:
            job[0].set_exception(error)
    return job is not None
