"""Models built and saved by OpenVINO, as the driver builds and saves them: the content of an .xml and a .bin."""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.modules["openvino_telemetry"] = None  # importing OpenVINO calls home if this loads

import openvino as ov  # noqa: E402
import openvino.opset8 as op  # noqa: E402


def saved(results, parameters):
    with tempfile.TemporaryDirectory() as folder:
        xml, weights = Path(folder, "model.xml"), Path(folder, "model.bin")
        ov.serialize(ov.Model(list(map(op.result, results)), parameters), xml, weights, "IR_V11")
        return xml.read_bytes(), weights.read_bytes()


@functools.cache
def add(k, size=2):
    """y = x + k. The XML is the same for every k."""
    x = op.parameter([size], np.float32, name="x")
    return saved([op.add(x, op.constant(np.full(size, k, np.float32), name="k"), name="y")], [x])


@functools.cache
def three_inputs():
    """(a - b) / c and a * c. The layers' names are in neither order."""
    c, a, b = (op.parameter([1, 2], np.float32, name=name) for name in ("0", "2", "1"))
    product = op.multiply(a, c, name="0th")
    return saved([op.divide(op.subtract(a, b), c), product], [a, b, c])


def reverse(*kinds):
    """Each input of three elements, backwards."""
    inputs = [op.parameter([3], getattr(ov.Type, kind)) for kind in kinds]
    return saved([op.gather(x, np.int32([2, 1, 0]), np.int32(0)) for x in inputs], inputs)
