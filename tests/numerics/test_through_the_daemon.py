"""Byte order and conversion, end to end. On the big-endian Python these are an s390x client of an x86 daemon."""

import struct

import numpy as np
import pytest
from onnx import TensorProto, helper

from nnservice import Conversion
from nnservice.errors import InvalidArgument
from nnservice.model import Builder, Op
from nnservice.numerics import tensorfile
from tests.numerics import graphs

FLOAT, HALF, BFLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE
ORDERS = [("little", "<"), ("big", ">")]
TIE = 1 + 2**-11  # halfway between two float16 values


# A model that only copied would hide two swaps that cancel, so each of these changes the element's size.
@pytest.mark.parametrize(("element", "code"), graphs.CODES.items())
def test_arrays_of_either_order(any_client, element, code):
    other = FLOAT if element == DOUBLE else DOUBLE
    with (
        any_client.prepare(graphs.cast(element, other)) as there,
        any_client.prepare(graphs.cast(other, element)) as back,
    ):
        for mark in "<>":
            assert there.run([np.array([1, 100], mark + code)])["y"].tolist() == [1, 100]
            result = back.run([np.array([1, 100], mark + graphs.CODES[other])])["y"]
            assert result.tolist() == [1, 100]
            assert result.dtype.isnative


@pytest.mark.parametrize(("order", "mark"), ORDERS)
@pytest.mark.parametrize(("element", "code"), graphs.CODES.items())
def test_pools_of_either_order(client, element, code, order, mark):
    target = TensorProto.INT16 if struct.calcsize(code) == 8 else TensorProto.INT64
    given, expected = struct.pack(f"{mark}2{code}", 1, 100), struct.pack(f"{mark}2{graphs.CODES[target]}", 1, 100)
    with client.prepare(graphs.cast(element, target)) as model, client.create_pool(64, byte_order=order) as pool:
        x = pool.tensor(0, [2], code)
        x.array[...] = [1, 100]

        model.execute([x], [pool.region(32, 32)])

        assert bytes(pool.memory) == given.ljust(32, b"\0") + expected.ljust(32, b"\0")


def test_a_reusable_execution(any_client):
    with (
        any_client.prepare(graphs.pad_into_conv()) as model,
        model.bind([np.array([[[[1, 2, 3]]]], ">f4")]) as execution,
    ):
        execution.run()
        assert execution.outputs["y"].tolist() == [[[[210, 321, 32]]]]
        execution.inputs["x"][...] = [4, 5, 6]
        execution.run()
        assert execution.outputs["y"].tolist() == [[[[540, 654, 65]]]]


@pytest.mark.parametrize("element", graphs.CODES)
def test_constants(any_client, element):
    with any_client.prepare(graphs.constant_transpose(element)) as model:
        assert model.run([])["y"].tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize("mark", "<>")
def test_the_constants_of_an_nnapi_graph(any_client, mark):
    b = Builder()
    padded = b.op(Op.PAD, b.input("x", [100]), np.array([[1, 0]], mark + "i4"))
    graph = b.build(y=b.op(Op.ADD, padded, np.arange(101).astype(mark + "f4"), 0))

    with any_client.prepare(graph) as model:
        assert model.run([np.ones(100, mark + "f4")])["y"].tolist() == [0, *range(2, 102)]


def test_a_big_endian_npy_file(any_client, tmp_path):
    np.save(tmp_path / "x.npy", np.array([[[[1, 2, 3]]]], ">f4"))

    with any_client.prepare(graphs.pad_into_conv()) as model:
        for x in (np.load(tmp_path / "x.npy", mmap_mode="r"), tensorfile.load(tmp_path / "x.npy")[""]):
            assert model.run([x])["y"].tolist() == [[[[210, 321, 32]]]]


@pytest.mark.parametrize("mark", "<>")
def test_strings(any_client, mark):
    text = (TensorProto.STRING, ["n"])
    proto = graphs.model([helper.make_node("Concat", ["x", "x"], ["y"], axis=0)], {"x": text}, {"y": (text[0], ["m"])})

    with any_client.prepare(proto) as model:
        assert model.run([np.array(["é", "x" * 258], mark + "U258")])["y"].tolist() == ["é", "x" * 258] * 2


@pytest.mark.parametrize("order", ["little", "big"])
def test_string_lengths_are_little_endian_in_any_pool(client, order):
    proto = graphs.cast(TensorProto.INT32, TensorProto.STRING)
    with client.prepare(proto) as model, client.create_pool(16, byte_order=order) as pool:
        x = pool.tensor(0, [1], np.int32)
        x.array[...] = 258

        model.execute([x], [pool.region(8, 8)])

        assert bytes(pool.memory[8:15]) == b"\3\0\0\0" + b"258"


NARROWED = [
    ({}, [1, 2**-20, np.inf, np.inf]),
    ({"mode": "float2half"}, [1 + 2**-10, 2**-20, np.inf, np.inf]),
    ({"mode": "f32tof16"}, [1 + 2**-10, 0, 65504, -np.inf]),
    ({"mode": "f32tof16", "scale": 0.5}, [0.5 + 2**-11, 0, 32768, -np.inf]),
]
WIDENED = [({}, [1.5, 2**-20]), ({"mode": "f16tof32"}, [1.5, 0]), ({"mode": "f16tof32", "scale": 2, "bias": 1}, [4, 1])]


@pytest.mark.parametrize("count", [1, 5000])
@pytest.mark.parametrize(("options", "expected"), NARROWED)
def test_narrowing_an_input_or_an_output(any_client, options, expected, count):
    x = np.array([TIE, 2**-20, 65536, np.inf] * count, ">f4")

    with any_client.prepare(graphs.cast(HALF, DOUBLE)) as model:
        assert model.run([x], convert={"x": Conversion(np.float32, **options)})["y"].tolist() == expected * count
    with any_client.prepare(graphs.cast(DOUBLE, FLOAT)) as model:
        y = model.run([x.astype(np.float64)], convert={"y": Conversion(np.float16, **options)})["y"]
    assert (y.dtype, y.tolist()) == (np.float16, expected * count)


@pytest.mark.parametrize(("options", "expected"), WIDENED)
def test_widening_an_input_or_an_output(any_client, options, expected):
    x = np.array([1.5, 2**-20], ">f2")

    with any_client.prepare(graphs.cast(FLOAT, DOUBLE)) as model:
        assert model.run([x], convert={"x": Conversion(np.float16, **options)})["y"].tolist() == expected
    with any_client.prepare(graphs.cast(FLOAT, HALF)) as model:
        y = model.run([x.astype(np.float32)], convert={"y": Conversion(np.float32, **options)})["y"]
    assert (y.dtype, y.tolist()) == (np.float32, expected)


def test_bfloat16_converts_both_ways(any_client):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x, expected = np.float32([1 + 2**-8, 1 + 3 * 2**-8]), [1, 1 + 2**-6]  # ties, which go to the even neighbour

    with any_client.prepare(graphs.cast(BFLOAT, FLOAT)) as model:
        assert model.run([x], convert={"x": Conversion(np.float32)})["y"].tolist() == expected
        assert model.run([x], convert={"y": Conversion(bfloat16)})["y"].dtype == bfloat16
    with any_client.prepare(graphs.cast(FLOAT, BFLOAT)) as model:
        y = model.run([x], convert={"y": Conversion(np.float32)})["y"]
    assert (y.dtype, y.tolist()) == (np.float32, expected)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        ({"x": Conversion(np.float32, mode="f16tof32")}, "'x'.*not a mode from float32 to float16"),
        ({"x": Conversion(np.float32, scale=2)}, "'x'.*takes no scale"),
        ({"y": Conversion(np.int32)}, "'y'.*cannot convert float32 to int32"),
    ],
)
def test_a_conversion_that_does_not_fit_is_refused(any_client, convert, message):
    with any_client.prepare(graphs.cast(HALF, FLOAT)) as model, pytest.raises(InvalidArgument, match=message):
        model.run([np.float32([1])], convert=convert)
