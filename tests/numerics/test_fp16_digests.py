"""Every mode against digests of nn-hal's and NumPy's results. `make test-fp16` checks all 2^32 inputs."""

import hashlib
import json
import os

import numpy as np
import pytest

from nnservice import fp16

# A block is the 2^24 inputs with one top byte. These hold the subnormal results, 1.0, the overflow and the NaNs.
BLOCKS = range(256) if os.environ.get("FP16_ALL_BLOCKS") else [0x33, 0xB7, 0x38, 0x3F, 0x47, 0xFF]


@pytest.fixture
def digests(shared):
    return json.loads((shared / "fp16" / "digests.json").read_text())


def sha256(array):
    return hashlib.sha256(array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)).hexdigest()


def floats(pattern):
    return np.array([int(pattern, 16)], f"u{len(pattern) // 2}").view(f"f{len(pattern) // 2}")


@pytest.mark.parametrize("block", BLOCKS, ids="{:02x}".format)
def test_narrowing_matches_the_digests(digests, block):
    x = np.arange(block << 24, (block + 1) << 24, dtype=np.uint32).view(np.float32)

    for mode in ("ieee", "float2half", "f32tof16"):
        assert sha256(fp16.narrow(x, mode)) == digests["narrow"][mode]["sha256_blocks"][block], mode


@pytest.mark.parametrize("mode", ["ieee", "f16tof32"])
def test_widening_matches_the_digests(digests, mode):
    assert sha256(fp16.widen(np.arange(1 << 16, dtype=np.uint16), mode)) == digests["widen"][mode]["sha256"]


@pytest.mark.parametrize("count", [1, 20_001])
@pytest.mark.parametrize(("mode", "convert"), [("f32tof16", fp16.narrow), ("f16tof32", fp16.widen)])
def test_scale_and_bias_match_the_vectors(digests, mode, convert, count):
    vectors = digests["scale_bias"][mode]

    for value, scale, bias, expected in vectors["vectors"] + vectors["unfused_vectors"]:
        result = convert(floats(value).repeat(count), mode, scale=floats(scale)[0], bias=floats(bias)[0])
        assert result.tobytes() == floats(expected).tobytes() * count, (value, scale, bias)
