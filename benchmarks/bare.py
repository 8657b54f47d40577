"""The engines, called directly. MLServer loads this file too, so it imports nothing of ours.

Each is exact, as ours are: OpenVINO stays in float32, and ONNX Runtime's 8-bit kernels do not saturate. `run` takes
and returns lists of arrays, as a server must; `bind` gives the cheapest call that repeats one request.
"""

import functools
import os
import sys

# Both would otherwise report their use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


class OnnxRuntime:
    def __init__(self, path, threads):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.x64quantprecision", "1")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.names = [spec.name for spec in self.session.get_inputs()]

    def run(self, inputs):
        return self.session.run(None, dict(zip(self.names, inputs, strict=True)))

    def bind(self, inputs):
        binding, self.outputs = self.session.io_binding(), [output.copy() for output in self.run(inputs)]
        for name, array in zip(self.names, inputs, strict=True):
            binding.bind_cpu_input(name, array)
        for spec, array in zip(self.session.get_outputs(), self.outputs, strict=True):
            binding.bind_output(spec.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return functools.partial(self.session.run_with_iobinding, binding)


class OpenVino:
    def __init__(self, path, threads):
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        self.request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(self, inputs):
        return list(self.request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())

    def bind(self, inputs):
        self.run(inputs)
        self.inputs = inputs
        return functools.partial(self.request.infer, share_outputs=True)


class LiteRt:
    def __init__(self, path, threads):
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(path, num_threads=threads)
        self.interpreter.allocate_tensors()
        self.inputs = [tensor["index"] for tensor in self.interpreter.get_input_details()]
        self.outputs = [tensor["index"] for tensor in self.interpreter.get_output_details()]

    def run(self, inputs):
        for index, array in zip(self.inputs, inputs, strict=True):
            self.interpreter.set_tensor(index, array)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(index) for index in self.outputs]

    def bind(self, inputs):
        self.run(inputs)
        return self.interpreter.invoke


ENGINES = {"onnxruntime": OnnxRuntime, "openvino": OpenVino, "litert": LiteRt}
BY_FORMAT = {".onnx": ("onnxruntime", "openvino"), ".tflite": ("litert", "openvino")}


def load(engine, path, threads):
    return ENGINES[engine](str(path), threads)


def save_ir(path, shapes, xml):
    import openvino

    model = openvino.Core().read_model(path)
    model.reshape(dict(enumerate(shapes)))
    openvino.save_model(model, xml, compress_to_fp16=False)
