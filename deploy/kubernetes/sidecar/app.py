"""An application beside the daemon. It needs no code for the daemon's restarts."""

import itertools
import time

import numpy as np
import onnx.parser

from nnservice import Client

DOUBLE = '<ir_version: 9, opset_import: ["": 19]> g (float[N] x) => (float[N] y) { y = Add(x, x) }'

# The target is in NNSERVICE_TARGET. `wait` outlasts the kubelet's first few back-offs.
with Client(wait=120) as client:
    model = client.prepare(onnx.parser.parse_model(DOUBLE))
    # 100 MB each way: more than a pod's /dev/shm could hold, which is not used.
    with model.bind({"x": np.zeros(25_000_000, np.float32)}) as execution:
        for n in itertools.count(1):
            execution.inputs["x"][-1] = n
            execution.run()
            print(f"2 * {n} = {execution.outputs['y'][-1]:.0f}; shared memory: {client.shared_memory}", flush=True)
            time.sleep(1)
