"""NVIDIA's server with its C++ ONNX Runtime backend, as the judge of what Triton answers."""

import os
import subprocess
import tempfile

import pytest

from tests.daemons import eventually, free_port


def program(variable):
    if not (path := os.environ.get(variable)):
        pytest.skip(f"NOT COMPARED WITH TRITON: set {variable} to that program's path")
    return path


class NativeTriton:
    """Serves every model in the folder that it can load."""

    def __init__(self, folder):
        ports = free_port(), free_port()
        self.grpc, self.http = (f"127.0.0.1:{port}" for port in ports)
        flags = {
            "model-repository": folder,
            "model-control-mode": "explicit",
            "load-model": "*",
            "exit-on-error": "false",
            "strict-readiness": "false",
            "allow-metrics": "false",
            "grpc-address": "127.0.0.1",
            "http-address": "127.0.0.1",
            "grpc-port": ports[0],
            "http-port": ports[1],
        }
        command = [program("TRITONSERVER"), *(f"--{flag}={value}" for flag, value in flags.items())]
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=environment)
        try:
            eventually(lambda: "Started HTTPService" in self.log or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.close()
            raise

    @property
    def log(self):
        with open(self._log.name, errors="replace") as log:
            return log.read()

    def close(self):
        self.process.kill()
        self.process.wait()
        self._log.close()
