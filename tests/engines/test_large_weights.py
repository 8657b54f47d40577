"""A large ONNX file's weights are read where they lie."""

import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from nnservice import errors
from nnservice.engines.onnx.weights import parse_sparing
from tests.engines.models import floats, load, parse

SIDE = 1100  # a square of float32 is over the 4 MB from which weights are mapped


def restored(content, smallest):
    proto, spared = parse_sparing(memoryview(content), smallest)
    for index, (start, end) in spared.items():
        proto.graph.initializer[index].raw_data = content[start:end]
    return proto


def test_sparing_the_weights_parses_like_protobuf_also_when_damaged():
    model = parse("(float[8] x) => (float[8] y) { y = Sum(x, a, b, c) }", a=floats(*range(8)), b=floats(1))
    more = onnx.ModelProto(graph={"initializer": [onnx.numpy_helper.from_array(floats(*range(8, 16)), "c")]})
    good, chance = model.SerializeToString() + more.SerializeToString(), random.Random(0)
    assert list(parse_sparing(memoryview(good), 16)[1]) == [0, 2]
    for count in range(3000):
        content = bytearray(good)
        if count:
            content[chance.randrange(len(good))] = chance.randrange(256)
        try:
            expected = onnx.ModelProto.FromString(bytes(content))
        except DecodeError:
            with pytest.raises(DecodeError):
                restored(bytes(content), 16)
        else:
            assert restored(bytes(content), 16).SerializeToString() == expected.SerializeToString()


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "reference"])
@pytest.mark.parametrize("padding", range(4))
def test_weights_at_any_alignment_can_be_folded(client, engine, padding):
    """Fusing the Mul into the Conv rewrites weights that lie in read-only memory."""
    weights = np.eye(SIDE, dtype=np.float32)[::-1, :, None, None]
    text = f"(float[1,{SIDE},1,1] x) => (float[1,{SIDE},1,1] y) {{ c = Conv(x, w) y = Mul(c, two) }}"
    model = parse(text, w=weights, two=np.float32(2))
    model.producer_name = "p" * (1 + padding)
    with client.prepare(model, engine=engine) as prepared:
        y = prepared.run([np.arange(SIDE, dtype=np.float32).reshape(1, -1, 1, 1)])["y"]
    assert y.ravel().tolist() == list(range(2 * SIDE - 2, -1, -2))


def test_weights_that_are_too_few_for_their_shape_are_refused():
    model = parse("(int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=np.ones(SIDE * SIDE, np.float32))
    model.graph.initializer[0].dims[0] += 1
    with pytest.raises(errors.Error, match="'w'"):
        load(model)
