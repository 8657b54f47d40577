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

Call = Callable[[], Any]
Job = tuple[Future[Any], Call]


class Threads(ThreadPoolExecutor):
    """A call goes to the thread that was busy last, whose stack is warm and whose lanes may poll.

    The others stay idle, and so end. The base class, which gRPC asks for, would keep them all and use them in turn.
    """

    def __init__(self, limit: int, idle_seconds: float = 60) -> None:
        super().__init__(limit)
        self._room, self._idle_seconds = limit, idle_seconds
        self._lock = threading.Lock()
        self._idle: list[tuple[Future[Any], SimpleQueue[Call]]] = []
        self._waiting = deque[Job]()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        call = partial(function, *args, **kwargs)
        with self._lock:
            if self._idle:
                future, inbox = self._idle.pop()
                inbox.put(call)
                return future
            future = _running()
            self._waiting.append((future, call))
            if not self._room:
                return future
            self._room -= 1
        try:
            threading.Thread(target=self._work, name="grpc", daemon=True).start()
        except RuntimeError:  # the system allows no more; raising would end gRPC's one dispatching thread
            with self._lock:
                self._room += 1
        return future

    def _work(self) -> None:
        inbox = SimpleQueue[Call]()
        while job := self._next(inbox):
            _run(*job)
            del job  # or an idle thread would keep its last request's bytes

    def _next(self, inbox: SimpleQueue[Call]) -> Job | None:
        future = _running()  # made now, while no caller is waiting
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._idle.append((future, inbox))
        try:
            return future, inbox.get(timeout=self._idle_seconds)
        except Empty:
            with self._lock:
                if not inbox.empty():
                    return future, inbox.get()
                self._idle.remove((future, inbox))
                self._room += 1
                return None


def _running() -> Future[Any]:
    """One that cannot be cancelled. gRPC never tries."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _run(future: Future[Any], call: Call) -> None:
    try:
        result = call()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
