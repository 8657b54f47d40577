"""Starting nnservice, Triton and MLServer, each on loopback with a scratch directory of its own."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import onnx
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.bare import OnnxRuntime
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
        self.http_address = self.address
        self.target = f"unix:{home / 'nn.sock'}"
        listeners = ["--socket", home / "nn.sock", "--listen", self.address]
        self.start([sys.executable, "-m", "nnservice", "serve", *listeners, *flags], {})

    def serve(self, path: Path, settings: str = ""):
        name = f"model{next(_numbers)}"
        (self.models / f"{name}.toml").write_text(settings)
        shutil.copyfile(path, self.models / f"{name}{path.suffix}")
        return self.loaded(name)


class Triton(Server):
    """Triton with its C++ ONNX Runtime backend. The variable TRITONSERVER names the program."""

    PROGRAM = os.environ.get("TRITONSERVER")

    def __init__(self, home: Path, *flags: object) -> None:
        super().__init__(home)
        if not self.PROGRAM:
            raise RuntimeError("there is no Triton to compare with; set TRITONSERVER")
        self.http_address = f"127.0.0.1:{(http_port := free_port())}"
        command = [self.PROGRAM, "--model-repository", self.models, "--model-control-mode=explicit"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={self.port}"]
        command += ["--http-address=127.0.0.1", f"--http-port={http_port}"]
        self.start([*command, "--allow-metrics=false", "--log-info=false", "--exit-timeout-secs=2", *flags], {})

    def serve(self, path: Path, threads: int = 1, instances: int = 1, max_batch: int = 0, delay: int = 0):
        """Load an ONNX file. With `max_batch`, its dynamic batcher waits up to `delay` microseconds."""
        name = f"model{next(_numbers)}"
        version = self.models / name / "1"
        version.mkdir(parents=True)
        (version / "model.onnx").symlink_to(path.resolve())
        lines = [
            f'backend: "onnxruntime" max_batch_size: {max_batch}',
            f"instance_group {{ count: {instances} kind: KIND_CPU }}",
            f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{threads}" }} }}',
            f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}" if max_batch else "",
        ]
        session = OnnxRuntime(path, 1).session  # Triton insists on the shapes that the engine infers
        for role, tensors in (("input", session.get_inputs()), ("output", session.get_outputs())):
            for tensor in tensors:
                element = onnx.TensorProto.DataType.Value(tensor.type.removeprefix("tensor(")[:-1].upper())
                kind = np_to_triton_dtype(onnx.helper.tensor_dtype_to_np_dtype(element))
                dims = [extent if isinstance(extent, int) else -1 for extent in tensor.shape][bool(max_batch) :]
                lines.append(f'{role} {{ name: "{tensor.name}" data_type: TYPE_{kind} dims: {dims} }}')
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

    def serve(self, path: Path, setting: Setting):
        name = f"model{next(_numbers)}"
        settings = {
            "name": name,
            "implementation": "mlserver_model.BareModel",
            "parameters": {"extra": {"path": str(path), **setting._asdict()}},
        }
        (self.models / name).mkdir()
        (self.models / name / "model-settings.json").write_text(json.dumps(settings))
        return self.loaded(name)
