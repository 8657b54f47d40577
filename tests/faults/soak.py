"""Well-behaved clients that check every answer, while faults are injected beside them.

`python -m tests.faults.soak` is the long run; test_soak.py is the short one.
"""

import argparse
import contextlib
import os
import threading
import time
from collections import Counter
from random import Random

import numpy as np

from nnservice import Client, errors
from tests.daemons import Daemon, eventually
from tests.faults.injectors import MODELS, WEIGHTS, WIDTH, Scene

FLAGS = ["--hang-timeout", 2, "--cores", 2]


def by_run(client, rng):
    model = client.prepare(MODELS["add"])
    while True:
        x = rng.random(rng.integers(1, 64), np.float32)
        yield np.array_equal(model.run([x])["y"], x + 1)


def by_bind(client, rng):
    execution = client.prepare(MODELS["add"]).bind([np.zeros(16)])
    while True:
        execution.inputs["x"][...] = x = rng.random(16, np.float32)
        execution.run()
        yield np.array_equal(execution.outputs["y"], x + 1)


def with_deadlines(client, rng):
    model = client.prepare(MODELS["count"])
    while True:
        n, x = rng.integers(0, 20, 2)
        yield model.run([n, [x]], timeout=120)["y"] == n + x


def on_pools(client, rng):
    model, pool = client.prepare(MODELS["add"]), client.create_pool(128)
    x, y = pool.tensor(0, [16], np.float32), pool.tensor(64, [16], np.float32)
    while True:
        x.array[...] = rng.random(16)
        model.execute([x], [y])
        yield np.array_equal(y.array, x.array + 1)


def by_streams(client, rng):
    """A cache that grows past being copied, with forks and missed deadlines. Only a daemon's end may lose it."""
    model, name = client.prepare(MODELS["history"], state="auto"), "past_key_values.0.key"
    while True:
        daemon = client.status().pid
        try:
            stream, kept = model.stream(), []
            while len(kept) < 300:
                new = rng.integers(0, 100, rng.choice([1, 1, 1, 40])).tolist()
                x, timeout = np.repeat(new, WIDTH).reshape(1, -1, WIDTH), rng.choice([None, 10 ** rng.uniform(-4, -2)])
                with contextlib.suppress(errors.MissedDeadline):
                    y = stream.run([rng.integers(0, 200), x], timeout=timeout)["y"]
                    kept += new
                    yield (y == sum(kept)).all()
                if rng.random() < 0.05:
                    stream = stream.fork()
            yield stream.state()[name][0, :, -1].tolist() == kept
        except errors.LeaseLost:
            assert client.status().pid != daemon, "a stream was lost, though its daemon lives"


class GoodClient(threading.Thread):
    def __init__(self, target, work, seed):
        super().__init__(name=f"{work.__name__} on {target}", daemon=True)
        self.target, self.work, self.seed = target, work, seed
        self.answers, self.failure, self.stopping = 0, None, False
        self.start()

    def run(self):
        try:
            with Client(self.target, wait=120) as client:
                for right in self.work(client, np.random.default_rng(self.seed)):
                    assert right, "a wrong answer"
                    self.answers += 1
                    if self.stopping:
                        return
        except BaseException as error:
            self.failure = error


def await_progress(clients, after):
    """Two more answers each, so that one began after the fault."""
    marks = [client.answers + 2 for client in clients]
    eventually(lambda: all(c.failure or c.answers >= mark for c, mark in zip(clients, marks, strict=True)), 120)
    for client in clients:
        if client.failure:
            raise AssertionError(f"{client.name} failed after {after}") from client.failure


def soak(daemon, faults, executions, seed):
    """How many right answers there were."""
    scene = Scene(daemon, Random(seed))
    plans = [(daemon.target, work) for work in (by_run, by_bind, with_deadlines, on_pools)]
    plans += [(target, by_streams) for target in (daemon.target, daemon.tcp_target)]
    clients = [GoodClient(*plan, [seed, n]) for n, plan in enumerate([*plans, (daemon.tcp_target, by_run)])]
    try:
        await_progress(clients, "the start")
        for number, fault in enumerate(faults):
            try:
                fault(scene)
            except BaseException as error:
                error.add_note(f"after {[each.__name__ for each in faults[:number][-3:]]}:\n{daemon.log[-1500:]}")
                raise
            await_progress(clients, fault.__name__)
            assert daemon.process.poll() is None, f"the daemon exited after {fault.__name__}"
            assert "Traceback" not in daemon.log, daemon.log
        while sum(client.answers for client in clients) < executions:
            await_progress(clients, "the last fault")
    finally:
        for client in clients:
            client.stopping = True
    for client in clients:
        client.join()
    eventually(lambda: not (s := daemon.status()).leases + s.pools + s.buffers + s.bursts + s.workers + len(s.models))
    assert not (status := daemon.status()).streams + status.state_bytes
    pid = daemon.process.pid
    with contextlib.suppress(FileNotFoundError):  # a descriptor may close while we look
        kept = [os.readlink(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")]
        assert len(kept) < 40, kept
    return sum(client.answers for client in clients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--executions", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    args, start = parser.parse_args(), time.monotonic()
    faults = Random(args.seed).choices(list(WEIGHTS), list(WEIGHTS.values()), k=args.faults)
    with contextlib.closing(Daemon(*FLAGS)) as daemon:
        answers = soak(daemon, faults, args.executions, args.seed)
    for name, count in Counter(fault.__name__ for fault in faults).most_common():
        print(f"{count:5} {name}")
    print(f"{answers} right answers beside {len(faults)} faults in {time.monotonic() - start:.0f} s, and no other")


if __name__ == "__main__":
    main()
