"""The session itself. Its methods, and the names of their arguments, are ONNX Runtime's."""

import functools
import importlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from nnservice.client.client import Client
from nnservice.client.model import Submission
from nnservice.client.private import default_target
from nnservice.client.session import options
from nnservice.client.session.io_binding import IOBinding, as_ort_value
from nnservice.errors import Cancelled, InvalidArgument
from nnservice.model.signature import TensorSpec

Names = Sequence[str] | None
Feed = Mapping[str, Any]

_ONNX_NAMES = {"float32": "float", "float64": "double"}
_TERMINATE_POLL_SECONDS = 0.01


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model in the daemon at `target`, or at NNSERVICE_TARGET. With neither, the process starts a private daemon."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: options.Providers = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        target: str | os.PathLike[str] | None = None,
        **_: Any,
    ) -> None:
        self._threads, self._options = options.threads_of(sess_options), sess_options
        self._source = os.path.abspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else path_or_bytes
        self._client = _client_of(
            f"unix:{os.fspath(target)}" if isinstance(target, os.PathLike) else target or default_target()
        )
        self.set_providers(providers)

    def set_providers(self, providers: options.Providers = None, provider_options: Any = None) -> None:
        self._providers = options.choose_providers(providers, self._client.capabilities().engines)
        engine = "openvino" if self._providers[0] == options.OPENVINO else None
        name = os.path.basename(self._source) if isinstance(self._source, str) else None
        self.model = self._client.prepare(self._source, engine=engine, threads=self._threads, name=name, copy=False)
        """The ordinary handle on the model."""
        # The daemon gives a ZipMap's output as a tensor and its labels.
        self._labels = self.model.metadata.labels if self.model.engine != "litert" else {}

    def run(self, output_names: Names, input_feed: Feed, run_options: Any = None) -> list[Any]:
        if run_options is None:
            return self._listed(output_names, self.model.run(_arrays(input_feed), outputs=_wanted(output_names)))
        return self._listed(output_names, _watch(self._submit(output_names, input_feed, run_options), run_options))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`, where `error` is empty after a success."""

        def report(done: Future[dict[str, Any]]) -> None:
            error = done.exception()
            callback([] if error else self._listed(output_names, done.result()), user_data, str(error or ""))

        submission = self._submit(output_names, input_feed, run_options)
        submission.add_done_callback(report)
        if run_options is not None:
            threading.Thread(target=_cancel_on_terminate, args=[submission, run_options], daemon=True).start()

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: Any = None
    ) -> list[Any]:
        return list(map(as_ort_value, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not iobinding.outputs:
            raise InvalidArgument("the binding has no outputs; call `bind_output` first")
        iobinding.deliver(self.run(list(iobinding.outputs), iobinding.inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(spec) for spec in self.model.inputs if not spec.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(spec) for spec in self.model.inputs if spec.optional]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(spec, self._labels.get(spec.name)) for spec in self.model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self.model.metadata
        return ModelMetadata._make([*metadata[:6], metadata.properties])

    def get_providers(self) -> list[str]:
        return self._providers.copy()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self._providers}

    def get_session_options(self) -> Any:
        return self._options or importlib.import_module("onnxruntime").SessionOptions()

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No profile is written; `nnservice bench --profile` makes one."""
        return ""

    def _submit(self, names: Names, feed: Feed, run_options: Any) -> Submission:
        if run_options is not None:
            options.check_run_options(run_options)
            if run_options.terminate:
                raise Cancelled("the run was not started, because RunOptions.terminate is set")
        return self.model.submit(_arrays(feed), outputs=_wanted(names))

    def _listed(self, names: Names, outputs: dict[str, Any]) -> list[Any]:
        for name, labels in self._labels.items():
            if name in outputs:
                rows = outputs[name].reshape(-1, len(labels)).tolist()
                outputs[name] = list(map(dict, map(functools.partial(zip, labels), rows)))
        return [outputs[name] for name in _wanted(names) or outputs]


@functools.cache
def _client_of(target: str) -> Client:
    return Client(target, wait=60)


def _wanted(names: Names) -> list[str] | None:
    if isinstance(names, str):
        raise InvalidArgument(f"the output names are a list, as in [{names!r}]")
    return None if names is None else list(names)


def _arrays(feed: Feed) -> dict[str, Any]:
    """With each OrtValue replaced by its array."""
    return {
        name: value.numpy() if type(value) is not np.ndarray and hasattr(value, "update_inplace") else value
        for name, value in feed.items()
    }


def _cancel_on_terminate(submission: Submission, run_options: Any) -> None:
    """Return when the run has ended."""
    try:
        while not run_options.terminate and wait([submission], _TERMINATE_POLL_SECONDS).not_done:
            pass
    finally:
        submission.cancel()


def _watch(submission: Submission, run_options: Any) -> dict[str, Any]:
    _cancel_on_terminate(submission, run_options)
    return submission.result()


def _node_arg(spec: TensorSpec, labels: Sequence[object] | None = None) -> NodeArg:
    if labels:
        return NodeArg(spec.name, f"seq(map({'string' if isinstance(labels[0], str) else 'int64'},tensor(float)))", [])
    element = _ONNX_NAMES.get(str(spec.type), str(spec.type).replace("_", ""))
    return NodeArg(spec.name, f"tensor({element})", [None if extent == "" else extent for extent in spec.shape or ()])
