"""The daemon that a program starts for itself."""

import os
import subprocess
import sys

import psutil

from nnservice import Client
from tests.daemons import eventually

PROGRAM = """
import sys, threading
from nnservice.client.private import default_target
thread = threading.Thread(target=default_target)
thread.start()
thread.join()
print(default_target(), flush=True)
sys.stdin.read()
"""


def test_it_outlives_the_thread_that_started_it_but_not_the_process():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        target = program.stdout.readline().decode().strip()
        with Client(target) as client:
            daemon = psutil.Process(client.status().pid)
        assert psutil.Process(program.pid).children() == [daemon]
        program.kill()
    eventually(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)
    assert not os.path.exists(os.path.dirname(target.removeprefix("unix:")))
