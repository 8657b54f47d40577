"""A client that does a bit of everything until it is killed: `victim TARGET fork|alone`."""

import os
import sys
import time

from nnservice import Client
from tests import graphs
from tests.graphs import f32

client = Client(sys.argv[1])
own = client.prepare(graphs.add(-os.getpid()))
own.run([f32(1)])
buffer = client.allocate(inputs=[(own, "x")], shape=[1000])
if sys.argv[2] == "fork" and os.fork() == 0:
    sys.stdin.read()  # it lives on until the test has seen everything released
    os._exit(0)
print(own.id, flush=True)
endless = client.prepare(graphs.count()).submit([graphs.FOREVER, f32(0)])
give_up = time.monotonic() + 60
while time.monotonic() < give_up:
    with client.prepare(graphs.add()) as model, client.create_pool(1 << 20), model.bind([f32(1)]) as execution:
        execution.run()
        model.run([f32(1, 2)])
