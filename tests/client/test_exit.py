"""A program that still uses the client while Python shuts down, when the client's thread has stopped."""

import subprocess
import sys

PROGRAM = """
import os, sys, nnservice.errors

class Holder:
    def __del__(self, write=os.write, Unavailable=nnservice.errors.Unavailable):
        try:
            self.client.create_pool(4096)
        except Unavailable as error:
            write(1, str(error).encode())
        self.pool.close()
        self.client.close()
        write(1, b", and closed")

holder = Holder()
holder.client = nnservice.Client(sys.argv[1])
holder.pool = holder.client.create_pool(4096)
"""


def test_a_destructor_at_exit_does_not_hang(daemon):
    done = subprocess.run([sys.executable, "-c", PROGRAM, daemon.target], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr, done.returncode) == ("the program is exiting, and closed", "", 0)
