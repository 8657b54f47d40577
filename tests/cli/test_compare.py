import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper


@pytest.fixture
def compare(tmp_path):
    ones = np.ones(3, np.float32)
    np.save(tmp_path / "ones.npy", ones)
    np.save(tmp_path / "big.npy", ones.astype(">f4"))
    np.save(tmp_path / "near.npy", ones + 2**-20)
    np.save(tmp_path / "swapped.npy", ones.byteswap())
    np.savez(tmp_path / "xy.npz", x=ones, y=ones)
    np.savez(tmp_path / "xz.npz", z=ones, x=ones)
    (tmp_path / "ones.pb").write_bytes(numpy_helper.from_array(ones, "t").SerializeToString())

    def run(arguments):
        command = [sys.executable, "-m", "nnservice", "compare", *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("big.npy ones.pb", 0, "all 3 elements match"),
        ("near.npy ones.npy", 1, "8 ULPs apart"),
        ("near.npy ones.npy --ulps 8", 0, "match"),
        ("near.npy ones.npy --rtol 1e-6", 0, "match"),
        ("near.npy ones.npy --android", 0, "match"),
        ("swapped.npy ones.npy", 1, "look swapped"),
        ("absent.npy ones.npy", 1, "absent.npy: No such file"),
    ],
)
def test_status_and_report(compare, arguments, status, text):
    done = compare(arguments)

    assert done.returncode == status
    assert text in done.stdout + done.stderr


def test_archives_are_compared_by_name(compare):
    report = json.loads(compare("xz.npz xy.npz --json").stdout)

    assert not report["ok"]
    assert {name: tensor["problem"] for name, tensor in report["tensors"].items()} == {
        "x": "",
        "y": "is missing",
        "z": "is not expected",
    }
