"""Model files are little-endian whatever machine reads them. These matter most on the big-endian Python."""

import hashlib
import struct
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from onnx import TensorProto, helper

from nnservice.engines import Options, open_model
from nnservice.errors import Error
from nnservice.memory.sealed import MAIN, SealedFile
from nnservice.model import conformance
from nnservice.model.cases import read_lines
from nnservice.numerics.elements import ElementType, decode, encode
from tests.numerics import graphs


@contextmanager
def session(pieces):
    with ExitStack() as stack:
        files = {name: SealedFile.of(content) for name, content in pieces.items()}
        for file in files.values():
            stack.callback(file.close)
        yield open_model(files, Options(engine="reference"))


def run(proto, *inputs, **files):
    with session({MAIN: [proto.SerializeToString()], **files}) as opened:
        return opened.run(inputs)[0].tolist()


@pytest.mark.parametrize(("element", "code"), graphs.CODES.items())
@pytest.mark.parametrize(("order", "mark"), [("little", "<"), ("big", ">")])
def test_bytes_and_arrays(element, code, order, mark):
    packed = struct.pack(f"{mark}2{code}", 1, 100)

    assert decode(packed, ElementType(element), [2], order).tolist() == [1, 100]
    assert {bytes(encode(np.array([1, 100], given + code), order)) for given in "<>"} == {packed}


def test_complex_parts_swap_apart_and_string_lengths_are_little_endian():
    assert decode(struct.pack(">2f", 1, 2), ElementType.COMPLEX64, [], "big") == 1 + 2j
    assert bytes(encode(np.array([1 + 2j], ">c16"))) == struct.pack("<2d", 1, 2)
    assert bytes(encode(np.array(["é"], ">U1"))) == b"\2\0\0\0\xc3\xa9"
    assert decode(b"\2\0\0\0\xc3\xa9", ElementType.STRING, [1]).tolist() == ["é"]


@pytest.mark.parametrize("place", ["initializer", "attribute"])
@pytest.mark.parametrize("element", graphs.CODES)
def test_constant_transpose(element, place):
    assert run(graphs.constant_transpose(element, place)) == [[1, 4], [2, 5], [3, 6]]


def test_pad_into_conv():
    assert run(graphs.pad_into_conv(), np.float32([[[[1, 2, 3]]]])) == [[[[210, 321, 32]]]]


@pytest.mark.parametrize("count", [4, 40_000])
def test_external_data(count):
    weights = graphs.constant("w", TensorProto.INT32, [count], range(count))
    content, weights.data_location = weights.raw_data, TensorProto.EXTERNAL
    weights.ClearField("raw_data")
    weights.external_data.add(key="location", value="data")
    proto = graphs.model([helper.make_node("Neg", ["w"], ["y"])], {}, {"y": (TensorProto.INT32, [count])}, [weights])

    assert run(proto, data=[content]) == list(range(0, -count, -1))


@pytest.mark.parametrize("folder", ["V1_0", "V1_1", "V1_2", "V1_3", "AIDL_V2", "AIDL_V3"])
def test_a_sample_of_the_conformance_vectors(shared, folder):
    """Two cases of each file, through the saved form of a model. The choice is arbitrary but the same everywhere."""
    faults, count = {}, 0
    for path in sorted((shared / "cts" / folder).glob("*.jsonl.xz"))[:: 1 if sys.byteorder == "big" else 8]:
        lines = [line for line in read_lines(path) if len(line.text) < 50_000]  # emulation is slow
        for line in sorted(lines, key=lambda line: hashlib.sha256(line.text).digest())[:2]:
            case = line.parse()
            if not case.expect_failure:
                count += 1
                try:
                    with session(case.model.to_files()) as opened:
                        faults[case.name] = conformance.fault(case, opened.run(case.inputs))
                except Error as error:
                    faults[case.name] = str(error)
    print(f"{folder}: {count} cases")

    assert count
    failed = [f"{name}: {fault}" for name, fault in faults.items() if fault]
    assert not failed, "\n".join(failed)
