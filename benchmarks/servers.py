"""Starting nnservice, Triton and MLServer, each on loopback with a scratch directory of its own."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.workloads import TESTBEDS

HERE = Path(__file__).resolve().parent
_numbers = itertools.count()


class Setting(NamedTuple):
    engine: str
    threads: int

    def __str__(self) -> str:
        return f"{self.engine} x{self.threads}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A process that speaks the Open Inference Protocol on `address`, and has its models in `models`."""

    def __init__(self, home: Path) -> None:
        self.home, self.models, self.port = home, home / "models", free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.models.mkdir(parents=True)

    def start(self, command: Sequence[object], environment: Mapping[str, str]) -> None:
        with open(self.home / "log", "w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **environment},
                cwd=self.home,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                socket.create_connection(("127.0.0.1", self.port)).close()
                self.client = InferenceServerClient(self.address)
                return
            time.sleep(0.05)
        self.close()
        raise RuntimeError(f"{command[0]} did not start:\n{(self.home / 'log').read_text()[-2000:]}")

    def close(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @contextmanager
    def loaded(self, name: str) -> Iterator[str]:
        self.client.load_model(name)
        try:
            yield name
        finally:
            with suppress(InferenceServerException):
                self.client.unload_model(name)


class Daemon(Server):
    def __init__(self, home: Path, *flags: object) -> None:
        super().__init__(home)
        self.target = f"unix:{home / 'nn.sock'}"
        listeners = ["--socket", home / "nn.sock", "--listen", self.address]
        self.start([sys.executable, "-m", "nnservice", "serve", *listeners, *flags], {})

    def serve(self, path: Path):
        name = f"model{next(_numbers)}"
        shutil.copyfile(path, self.models / f"{name}{path.suffix}")
        return self.loaded(name)


class Triton(Server):
    def __init__(self, home: Path) -> None:
        super().__init__(home)
        (self.packages,) = (TESTBEDS / "triton").glob("lib/*/site-packages")
        root = self.packages / "pytriton" / "tritonserver"
        command = [root / "bin" / "tritonserver", "--backend-directory", root / "backends"]
        command += ["--model-repository", self.models, "--model-control-mode=explicit", "--exit-timeout-secs=2"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={self.port}"]
        command += ["--allow-http=false", "--allow-metrics=false", "--log-info=false"]
        libraries = f"{sysconfig.get_config_var('LIBDIR')}:{self.packages / 'nvidia_pytriton.libs'}"
        self.start(command, {"LD_LIBRARY_PATH": libraries, "PYTHONHOME": sys.base_prefix})

    def serve(
        self,
        path: Path,
        setting: Setting,
        inputs: Mapping[str, np.ndarray],
        outputs: Mapping[str, np.ndarray],
        max_batch: int = 0,
        more: str = "",
    ):
        """Load a model whose tensors are like these. `more` is added to its configuration."""
        name = f"model{next(_numbers)}"
        version = self.models / name / "1"
        version.mkdir(parents=True)
        shutil.copy(HERE / "served" / "triton_model.py", version / "model.py")
        settings = {
            "sys_path": [str(HERE), str(self.packages)],
            "engine": {"path": str(path), **setting._asdict()},
            "inputs": list(inputs),
            "outputs": list(outputs),
        }
        (version / "settings.json").write_text(json.dumps(settings))
        lines = ['backend: "python"', f"max_batch_size: {max_batch}", more]
        for role, tensors in (("input", inputs), ("output", outputs)):
            for tensor, array in tensors.items():
                kind, dims = np_to_triton_dtype(array.dtype), list(array.shape[1:] if max_batch else array.shape)
                lines.append(f'{role} {{ name: "{tensor}" data_type: TYPE_{kind} dims: {dims} }}')
        (version.parent / "config.pbtxt").write_text("\n".join(lines))
        return self.loaded(name)


class MLServer(Server):
    def __init__(self, home: Path) -> None:
        super().__init__(home)
        settings = {
            "host": "127.0.0.1",
            "grpc_port": self.port,
            "http_port": free_port(),
            "grpc_max_message_length": 1 << 30,
            "metrics_endpoint": None,
            "parallel_workers": 0,
            "debug": False,
        }
        (self.models / "settings.json").write_text(json.dumps(settings))
        command = [TESTBEDS / "mlserver" / "bin" / "mlserver", "start", self.models]
        self.start(command, {"PYTHONPATH": f"{HERE}:{HERE / 'served'}"})

    def serve(self, path: Path, setting: Setting, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]):
        name = f"model{next(_numbers)}"
        settings = {
            "name": name,
            "implementation": "mlserver_model.BareModel",
            "parameters": {"extra": {"path": str(path), **setting._asdict()}},
        }
        (self.models / name).mkdir()
        (self.models / name / "model-settings.json").write_text(json.dumps(settings))
        return self.loaded(name)
