"""The `onnxruntime` engine."""

from collections.abc import Sequence
from typing import Any

from onnxruntime.capi import _pybind_state as ort

from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Options, Run, Session, Slot
from nnservice.engines.onnx_model import OnnxModel
from nnservice.engines.ort_run import OrtRun, explain
from nnservice.engines.shapes import ShapeOracle
from nnservice.errors import InvalidModel
from nnservice.numerics.elements import Array

ort.set_default_logger_severity(4)


class OrtSession(Session):
    engine = "onnxruntime"

    def __init__(self, model: OnnxModel, options: Options) -> None:
        self.inputs, self.outputs = model.inputs, model.outputs
        self._oracle = ShapeOracle(self.inputs, self.outputs, model.outputs_are_computed())
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = options.threads
        settings.log_severity_level = 4
        settings.add_session_config_entry("session.x64quantprecision", "1")
        settings.add_session_config_entry("session.load_model_format", "ONNX")
        if model.data:
            views = list(model.data.values())
            settings.add_external_initializers_from_files_in_memory(list(model.data), views, list(map(len, views)))
        try:
            self._session: Any = ort.InferenceSession(settings, model.proto.SerializeToString(), False, False)
            self._session.initialize_session(["CPUExecutionProvider"], [{}], set())
        except Exception as error:
            raise explain(error, InvalidModel, "ONNX Runtime refuses the model") from None

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        return OrtRun(self._session, self._oracle, inputs, outputs)
