"""A folder of models, and the daemon that serves it."""

import contextlib

import onnx
import tritonclient.grpc as triton

from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually


def external(k, location="k.data"):
    """y = x + k, as the bytes of a model and of its external data."""
    model = graphs.add()
    tensor = model.graph.initializer[0]
    tensor.CopyFrom(onnx.numpy_helper.from_array(graphs.f32(k), "k"))
    onnx.external_data_helper.set_external_data(tensor, location, 0, 4)
    tensor.ClearField("raw_data")
    return model.SerializeToString(), graphs.f32(k).tobytes()


class Folder:
    def __init__(self, path, start_daemon):
        self.path, self._start = path, start_daemon

    def write(self, name, content):
        """A number k stands for the model y = x + k."""
        if isinstance(content, int):
            content = graphs.add(content).SerializeToString()
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def serve(self, *flags, poll=0.02):
        """Returns once every model has been tried."""
        self.daemon = self._start("--models", self.path, "--models-poll", poll, *flags)
        eventually(lambda: all(state != "LOADING" for _, _, state, _ in self.index()), 120)
        return self.daemon

    @contextlib.contextmanager
    def stock(self):
        with triton.InferenceServerClient(self.daemon.target) as client:
            yield client

    def index(self):
        with self.stock() as client:
            return [(m.name, m.version, m.state, m.reason) for m in client.get_model_repository_index().models]

    def fault(self, name):
        return next((reason for model, _, _, reason in self.index() if model == name and reason), "")

    def k(self, name):
        """What the model adds, or None if it is not served."""
        with Client(self.daemon.target) as client, contextlib.suppress(errors.NotFound):
            (y,) = client.model(name).run([graphs.f32(0, 0)]).values()
            return y[0]

    @property
    def ready(self):
        with self.stock() as client:
            return client.is_server_ready()
