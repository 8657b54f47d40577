import threading

import pytest

from nnservice.api.threads import Threads
from tests.daemons import eventually


def test_a_blocked_call_delays_no_other_until_the_limit():
    threads, gate = Threads(2), threading.Event()
    first = threads.submit(gate.wait)
    assert threads.submit(pow, 2, exp=3).result(60) == 8

    second, third = threads.submit(gate.wait), threads.submit(lambda: gate.is_set())
    gate.set()

    assert [call.result(60) for call in (first, second, third)] == [True] * 3


def test_a_failure_goes_to_its_future():
    threads = Threads(1)
    with pytest.raises(ZeroDivisionError):
        threads.submit(divmod, 1, 0).result(60)
    assert threads.submit(abs, -1).result(60) == 1


def test_idle_threads_end_and_lose_no_call():
    threads = Threads(2, idle_seconds=1e-5)
    used = {threads.submit(threading.current_thread).result(60) for _ in range(300)}
    eventually(lambda: not any(thread.is_alive() for thread in used))
    assert threads.submit(abs, -1).result(60) == 1
