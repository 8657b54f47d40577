"""Start a daemon, run a small network through shared memory, and print the result and the round-trip time."""

import statistics
import time

import numpy as np

from nnservice import Client
from nnservice.client.private import private_daemon
from nnservice.model import Activation, Builder, Op

# A two-layer network that computes XOR.
builder = Builder()
x = builder.input("x", [4, 2])
weights, bias = np.float32([[1, 1], [1, 1]]), np.float32([0, -1])
hidden = builder.op(Op.FULLY_CONNECTED, x, weights, bias, Activation.RELU)
y = builder.op(Op.FULLY_CONNECTED, hidden, np.float32([[1, -2]]), np.float32([0]), Activation.NONE)

with private_daemon() as target, Client(target) as client:
    model = client.prepare(builder.build(y=y))
    with model.bind({"x": [[0, 0], [0, 1], [1, 0], [1, 1]]}) as execution:
        times = []
        for _ in range(5000):
            start = time.perf_counter()
            execution.run()
            times.append(time.perf_counter() - start)
        for (a, b), [result] in zip(execution.inputs["x"], execution.outputs["y"], strict=True):
            print(f"{a:.0f} XOR {b:.0f} = {result:.0f}")
print(f"round trip to the daemon's worker, through shared memory: {statistics.median(times) * 1e6:.1f} µs")
