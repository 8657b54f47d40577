"""From OpenVINO's graph to a compiled model that gives right answers."""

import math
from typing import Any

from nnservice.engines.interface import Options
from nnservice.engines.limits import check_size
from nnservice.engines.onnx.saturation import saturates
from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import Model, Node
from nnservice.engines.openvino.library import config, core, device, explain, ops, ov
from nnservice.engines.openvino.reading import Source, spec_of
from nnservice.engines.openvino.run import Traits
from nnservice.engines.openvino.workarounds import indices, integers, nan, operations, strings
from nnservice.engines.openvino.workarounds.guards import Guards, Refusal
from nnservice.errors import Unsupported

_CARRIED = ("f32", "f16", "i8", "u8", "i32", "i64")
_LIGHT_BYTES = 1 << 20  # of all tensors together


def compile_source(source: Source, options: Options) -> tuple[Any, Traits]:
    serial = _runs_serially(source.model, options.max_tensor_bytes)
    try:
        model, traits = _corrected(source, serial)
        settings = config(options, serial)
        if device(options) == "CPU" and saturates():
            settings["LP_TRANSFORMS_MODE"] = "NO"  # quantised operations are then computed in float32
        if device(options) == "CPU" and _may_have_attention(model):
            settings["SNIPPETS_MODE"] = "DISABLE"
        return core().compile_model(model, device(options), settings), traits
    except Exception as error:
        raise explain(error, Unsupported, "OpenVINO cannot compile the model") from None


def _may_have_attention(model: Model) -> bool:
    """Snippets, OpenVINO's generator of fused kernels, is wrong if keys and values are transposed and queries are not.

    Transformers are as fast without it. Other models keep it: it halves the time of arithmetic on a large image.
    """
    return any(node.get_type_name() in ("Softmax", "ScaledDotProductAttention") for node in graph.walk(model))


def _corrected(source: Source, serial: bool) -> tuple[Model, Traits]:
    model = source.model
    operations.apply(model)
    finite = nan.keep_nan(model)
    refusals: list[Refusal] = []

    def fill(nodes: list[Node], guards: Guards) -> None:
        if not source.own_format:
            indices.guard(nodes, guards)
        integers.guard(nodes, guards)

    verdict = Guards(refusals).add(model, fill)
    parameters = [part for parameter in model.get_parameters() for part in strings.parameters(parameter)]
    ports = [part for result in model.get_results() for part in strings.results(result.input_value(0))]
    computed = {graph.key(port) for port in ports if graph.kind(port) not in ("Parameter", "Constant")}
    fixed = all(spec.fixed_shape is not None and 0 not in spec.fixed_shape for spec in source.outputs)
    in_place = fixed and len(computed) == len(ports) == len(source.outputs)
    for result in model.get_results():  # or each output would seem to have a second reader
        result.input_value(0).remove_target_input(result.input(0))
    results = [ops.result(port) for port in ([*ports, verdict] if refusals else ports)]
    traits = Traits(in_place, serial, refusals, finite, *_variables(model))
    return ov.Model(results, model.get_sinks(), parameters), traits


def _variables(model: Model) -> tuple[list[tuple[str, int, tuple[int | str, ...] | None]], str]:
    """Those that can be carried on, or why they cannot."""
    ports = {node.get_variable_id(): node.output(0) for node in model.get_ops() if node.get_type_name() == "ReadValue"}
    for name, port in ports.items():
        if graph.type_name(port) not in _CARRIED:
            return [], f"OpenVINO does not let us set variable {name!r}, which is {graph.type_name(port)}"
    specs = [spec_of("variable", ports[name], name) for name in sorted(ports)]
    return [(spec.name, int(spec.type), spec.shape) for spec in specs], ""


def _runs_serially(model: Model, max_tensor_bytes: int) -> bool:
    """It also refuses a tensor over the limit."""
    total, quantized = _LIGHT_BYTES if model.is_dynamic() else 0, False
    for node in graph.walk(model):
        for port in node.outputs():
            element = port.get_element_type()
            quantized |= node.get_type_name() == "FakeQuantize" or (
                element.bitwidth <= 8 and element != ov.Type.boolean
            )
            if (shape := port.get_partial_shape()).is_static:
                dims = list(shape.to_shape())
                size = math.prod(dims) * element.bitwidth // 8
                check_size(node.get_friendly_name(), dims, size, max_tensor_bytes)
                total += size
    # Streams that share dequantised weights can corrupt them: a quantised MobileNet came out wrong on most loads.
    return quantized or total < _LIGHT_BYTES
