"""FP16 conversion, against values worked out from the formats. Also runs on the big-endian Python."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnservice import fp16
from nnservice.errors import InvalidArgument

NARROWING = ["ieee", "float2half", "f32tof16"]
# The input, then its result in each mode.
NARROWED = [
    (0x3F800000, 0x3C00, 0x3C00, 0x3C00),  # 1
    (0x80000000, 0x8000, 0x8000, 0x8000),  # -0
    (0x3F801000, 0x3C00, 0x3C01, 0x3C01),  # a tie above an even result
    (0xBF803000, 0xBC02, 0xBC02, 0xBC02),  # a tie above an odd one
    (0x3F800FFF, 0x3C00, 0x3C00, 0x3C00),
    (0x33000000, 0x0000, 0x0001, 0x0000),  # half the smallest subnormal
    (0xB7FFEFFF, 0x8200, 0x8200, 0x8000),  # either side of where f32tof16 stops flushing
    (0xB7FFF000, 0x8200, 0x8200, 0x8400),
    (0x477FEFFF, 0x7BFF, 0x7BFF, 0x7BFF),  # either side of overflow
    (0x477FF000, 0x7C00, 0x7C00, 0x7BFF),
    (0xFF7FFFFF, 0xFC00, 0xFC00, 0xFBFF),
    (0x7F800000, 0x7C00, 0x7C00, 0xFC00),  # f32tof16 turns +inf into -inf
    (0xFF800000, 0xFC00, 0xFC00, 0xFC00),
    (0x7F800001, 0x7C01, 0x7C01, 0xFE00),  # a signalling NaN whose payload is cut off
    (0x7F804000, 0x7C02, 0x7C02, 0xFE02),
    (0xFFC00000, 0xFE00, 0xFE00, 0xFE00),
]
WIDENED = [
    (0x3C00, 0x3F800000, 0x3F800000),
    (0x0001, 0x33800000, 0x00000000),
    (0x83FF, 0xB87FC000, 0x80000000),
    (0x0400, 0x38800000, 0x38800000),
    (0xFC00, 0xFF800000, 0xFF800000),
    (0x7C01, 0x7F802000, 0x7FC02000),
    (0xFFFF, 0xFFFFE000, 0xFFFFE000),
]


@pytest.fixture(params=["accelerated", "numpy"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(fp16, "ACCELERATED_FROM", 1 if request.param == "accelerated" else sys.maxsize)


def floats(patterns):
    return np.asarray(patterns, np.uint32).view(np.float32)


def bits(array):
    return array.astype(array.dtype.newbyteorder("=")).view(f"u{array.itemsize}")


def swapped(array):
    return array.astype(array.dtype.newbyteorder("S"))


@pytest.mark.parametrize("mode", NARROWING)
def test_narrowing_at_every_position_of_an_array(either_path, mode):
    # Vector instructions take whole groups and scalar code the rest, and the two treat NaNs differently.
    for value, *results in NARROWED:
        for length in (1, 37):
            assert (
                bits(fp16.narrow(floats([value] * length), mode)).tolist() == [results[NARROWING.index(mode)]] * length
            )


@pytest.mark.parametrize("mode", NARROWING)
def test_narrowing_one_odd_value_among_ordinary_ones(either_path, mode):
    for value, *results in NARROWED:
        x = floats([0x3F800000] * 500 + [value] + [0] * 500)
        assert bits(fp16.narrow(x, mode)).tolist() == [0x3C00] * 500 + [results[NARROWING.index(mode)]] + [0] * 500


def test_f32tof16_mends_a_few_subnormals_as_it_does_many():
    tiny = np.random.default_rng(1).integers(0x32000000, 0x39000000, 5000) | np.arange(5000) % 2 << 31
    among_ones = np.ones((5000, 100), np.float32)
    among_ones[:, 7] = floats(tiny)
    assert np.array_equal(bits(fp16.narrow(among_ones, "f32tof16"))[:, 7], bits(fp16.narrow(floats(tiny), "f32tof16")))


@pytest.mark.parametrize(("column", "mode"), [(0, "ieee"), (1, "f16tof32")])
def test_widening_at_every_position_of_an_array(either_path, column, mode):
    for value, *results in WIDENED:
        for length in (1, 37):
            assert bits(fp16.widen(np.full(length, value, np.uint16), mode)).tolist() == [results[column]] * length


@pytest.mark.parametrize("mode", ["ieee", "float2half"])
def test_every_midpoint_and_its_neighbours(either_path, mode):
    low = np.arange(0x7BFF, dtype=np.uint16)
    exponent, fraction = (low >> 10).astype(int), low & 0x3FF
    middle = np.ldexp(fraction + 0.5 + 1024 * (exponent > 0), np.maximum(exponent, 1) - 25).astype(np.float32)
    at_tie = low + (low & 1 if mode == "ieee" else 1)

    for sign in (0, 1):
        for step, expected in ((-1, low), (0, at_tie), (1, low + 1)):
            x = floats(bits(middle).astype(np.int64) + step + (sign << 31))
            assert np.array_equal(bits(fp16.narrow(x, mode)), expected | sign << 15)


@pytest.mark.parametrize("mode", NARROWING)
def test_both_paths_give_the_same_bits_over_several_blocks(monkeypatch, mode):
    x = floats(np.random.default_rng(0).integers(1 << 32, size=1_100_001))
    accelerated = fp16.narrow(x, mode)
    monkeypatch.setattr(fp16, "ACCELERATED_FROM", sys.maxsize)

    assert np.array_equal(bits(fp16.narrow(x, mode)), bits(accelerated))


def test_every_half_survives_a_round_trip(either_path):
    halves = np.arange(1 << 16, dtype=np.uint16)

    assert np.array_equal(bits(fp16.narrow(fp16.widen(halves))), halves)


def test_scale_and_bias_round_twice_and_always_apply():
    # (1 + 2^-12)^2 is 1 + 2^-11 + 2^-24, and float32 drops the last term; fused, it would be all that remains.
    value = 1 + 2**-12
    assert fp16.narrow(np.float32(value * 2**20), "f32tof16", scale=value, bias=-(1 + 2**-11) * 2**20) == 0
    assert bits(fp16.narrow(np.float32(-0.0), "f32tof16", scale=1)) == 0  # -0 + 0 is +0
    assert bits(fp16.narrow(np.float32(-0.0), "f32tof16", bias=-0.0)) == 0x8000
    assert bits(fp16.narrow(np.float32(1e30), "f32tof16", scale=1e30)) == 0xFC00
    assert fp16.widen(np.float16([1.5, -2]), "f16tof32", scale=2, bias=1).tolist() == [4, -3]


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = [np.copy, np.asfortranarray, swapped, unaligned, lambda array: array.repeat(2, 1)[:, ::2]]


@pytest.mark.parametrize("out_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_input_and_output(either_path, layout, out_layout):
    x, half = floats([row[0] for row in NARROWED]).reshape(4, 4), np.uint16([row[1] for row in NARROWED]).reshape(4, 4)
    narrowed, widened = out_layout(np.zeros((4, 4), np.float16)), out_layout(np.zeros((4, 4), np.float32))
    source = layout(x)
    source.flags.writeable = False

    assert fp16.narrow(source, out=narrowed) is narrowed
    assert fp16.widen(layout(half), out=widened) is widened
    assert np.array_equal(bits(narrowed), half)
    assert np.array_equal(bits(widened), bits(fp16.widen(half)))


def test_out_may_overlap_the_input(either_path):
    values = np.arange(1_100_000, dtype=np.float32) % 2048
    memory = values.copy()

    half = fp16.narrow(memory, out=memory.view(np.float16)[: values.size])
    assert np.array_equal(half, values)
    assert np.array_equal(fp16.widen(half, out=memory), values)


def test_scalars_lists_empty_arrays_and_bit_patterns():
    assert fp16.narrow(1.5).shape == ()
    assert fp16.narrow([[1, 2]]).tolist() == [[1, 2]]
    assert fp16.widen(np.empty((0, 3), np.float16)).shape == (0, 3)
    assert fp16.narrow(np.float32([1]), out=np.empty(1, np.uint16)).tolist() == [0x3C00]


def test_float64_is_rounded_once():
    assert bits(fp16.narrow(1 + 2**-11 + 2**-40)) == 0x3C01  # float32 would make it a tie, which goes down


def test_threads_convert_at_once():
    arrays = [np.full(50_000, value, np.float32) for value in range(32)]

    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(fp16.narrow, arrays), arrays))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp16.narrow([1.0], "f16tof32"), "those are ieee, float2half, f32tof16"),
        (lambda: fp16.widen(np.float16([1]), "float2half"), "those are ieee, f16tof32"),
        (lambda: fp16.narrow([1.0], scale=2), "takes no scale or bias"),
        (lambda: fp16.narrow([1.0], "f32tof16", scale=[2]), "must be one number"),
        (lambda: fp16.narrow([1j]), "cannot narrow complex128"),
        (lambda: fp16.narrow(["1"]), "cannot narrow"),
        (lambda: fp16.widen(np.float32([1])), "cannot widen float32"),
        (lambda: fp16.narrow([1.0], out=np.empty(2, np.float16)), r"out is float16\[2\], but must be float16\[1\]"),
        (lambda: fp16.narrow([1.0], out=np.empty(1, np.float32)), "out is float32"),
        (lambda: fp16.narrow([1.0], out=np.frombuffer(bytes(2), np.float16)), "read-only"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call()


@pytest.mark.skipif(sys.byteorder == "big", reason="ONNX Runtime has no big-endian build")
def test_small_arrays_load_no_engine():
    code = "import sys; from nnservice import fp16; fp16.narrow([1.0]); sys.exit('onnxruntime' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
