"""Tensor files. Also runs on the big-endian Python."""

import random
import struct

import numpy as np
import pytest
from onnx import TensorProto

from nnservice.errors import InvalidArgument
from nnservice.numerics.tensorfile import load


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", ["f2", "f4", "f8", "i2", "u4", "i8", "c8", "U1"])
def test_numpy_files_of_either_byte_order_load_native(tmp_path, order, code):
    values = np.array([[1, 2], [3, 4]]).astype(code)
    stored = np.asfortranarray(values.astype(order + code))
    np.save(tmp_path / "a.npy", stored)
    np.savez_compressed(tmp_path / "a.npz", x=stored)

    for loaded in (load(tmp_path / "a.npy")[""], load(tmp_path / "a.npz")["x"]):
        assert loaded.dtype.isnative and loaded.flags.c_contiguous
        assert loaded.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"data_type": TensorProto.FLOAT, "raw_data": struct.pack("<2f", 1, -2)}, [1, -2]),
        ({"data_type": TensorProto.INT64, "raw_data": struct.pack("<2q", 1, -2)}, [1, -2]),
        ({"data_type": TensorProto.FLOAT16, "int32_data": [0x3C00, 0xC000]}, [1, -2]),
        ({"data_type": TensorProto.STRING, "string_data": [b"a", b"\xff"]}, ["a", "\udcff"]),
    ],
)
def test_onnx_tensors(tmp_path, fields, expected):
    (tmp_path / "t.pb").write_bytes(TensorProto(name="t", dims=[2], **fields).SerializeToString())

    assert load(tmp_path / "t.pb")["t"].tolist() == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.npy", None, "No such file"),
        ("text.npy", b"1,2,3", "is not a NumPy"),
        ("empty.pb", b"", "not an ONNX TensorProto"),
        ("short.pb", TensorProto(data_type=1, dims=[2], raw_data=bytes(4)), "damaged ONNX tensor"),
        ("outside.pb", TensorProto(data_type=1, data_location=TensorProto.EXTERNAL), "in another file"),
        ("objects.npy", np.array([{}]), "pickled"),
        ("untyped.npy", np.zeros(1, "V2"), "bfloat16"),
        ("dates.npy", np.zeros(1, "M8[s]"), "not a tensor element type"),
    ],
)
def test_unusable_files_are_refused_by_name(tmp_path, name, content, message):
    if isinstance(content, np.ndarray):
        np.save(tmp_path / name, content)
    elif content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.SerializeToString())

    with pytest.raises(InvalidArgument, match=f"{name}: .*{message}"):
        load(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pb"])
def test_damage_loads_or_is_refused_and_raises_nothing_else(tmp_path, name):
    np.save(tmp_path / "a.npy", np.arange(4))
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(4))
    (tmp_path / "a.pb").write_bytes(TensorProto(data_type=1, dims=[1, 2], float_data=[1, 2]).SerializeToString())
    path, rng, refused = tmp_path / name, random.Random(0), 0
    intact = path.read_bytes()

    for _ in range(300):
        at = rng.randrange(len(intact))
        path.write_bytes(intact[:at] + rng.randbytes(1) + rng.choice([b"", intact[at + 1 :]]))
        try:
            load(path)
        except InvalidArgument:
            refused += 1
    assert refused > 100
