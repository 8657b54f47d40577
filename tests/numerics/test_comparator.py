"""The comparator. Also runs on the big-endian Python."""

import json

import numpy as np
import pytest

from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import ElementType
from nnservice.testing import Tolerance, assert_close, compare

EXACT = Tolerance(ulps=0)
# The bit patterns of 1.0 and of infinity.
PATTERNS = {
    "float16": (0x3C00, 0x7C00),
    "bfloat16": (0x3F80, 0x7F80),
    "float32": (0x3F800000, 0x7F800000),
    "float64": (0x3FF << 52, 0x7FF << 52),
}


class Format:
    def __init__(self, name):
        self.dtype = np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)
        self.one, self.infinity = PATTERNS[name]
        self.sign = 1 << (8 * self.dtype.itemsize - 1)

    def __call__(self, *patterns):
        return np.array(patterns, f"u{self.dtype.itemsize}").view(self.dtype)


@pytest.fixture(params=PATTERNS)
def f(request):
    return Format(request.param)


def test_four_ulps_is_the_default(f):
    assert compare(f(f.one + 4, f.one - 4), f(f.one, f.one))
    assert compare(f(f.one + 5), f(f.one)).worst.distance == 5


def test_distance_across_zero(f):
    assert compare(f(0), f(f.sign), EXACT)
    assert compare(f(2), f(f.sign | 2))
    assert compare(f(2), f(f.sign | 3)).worst.distance == 5


def test_opposite_signs_are_far_apart(f):
    largest = f.infinity - 1

    assert compare(f(f.one), f(f.sign | f.one)).worst.distance == 2 * f.one
    assert compare(f(f.sign | largest), f(largest)).worst.distance == 2 * largest


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(ulps=1 << 70), Tolerance(atol=1e300, rtol=1e300)])
def test_infinities_and_nans_match_only_their_own_kind(f, tolerance):
    kinds = [f.infinity - 1, f.infinity, f.sign | f.infinity, f.infinity + 1]  # the first, second and last are adjacent

    for actual in kinds:
        for expected in kinds:
            assert compare(f(actual), f(expected), tolerance).ok == (actual == expected)


def test_nans_match_whatever_their_bits_unless_rejected(f):
    assert compare(f(f.infinity + 1), f(f.sign | f.infinity + 3))
    assert not compare(f(f.infinity + 1), f(f.infinity + 1), Tolerance(equal_nan=False))


def test_distance_counts_the_steps_of_nextafter():
    rng = np.random.default_rng(0)
    for dtype in (np.float16, np.float32, np.float64):
        for start in (*rng.normal(size=5), 0, 1, -2):
            value = np.array([start], dtype)
            moved, steps = value, int(rng.integers(1, 40))
            for _ in range(steps):
                moved = np.nextafter(moved, dtype(-np.inf))
            assert compare(moved, value, EXACT).worst.distance == steps


def test_relative_tolerance_scales_with_the_expected_value():
    tolerance = Tolerance(atol=1, rtol=0.5)

    assert compare(np.float32([4]), np.float32([10]), tolerance)
    assert not compare(np.float32([10]), np.float32([4]), tolerance)
    assert not compare(np.float32([1 + 2**-23]), np.float32([1]), Tolerance(atol=0))


def test_integers_are_exact_and_do_not_wrap():
    assert compare(np.int64([2**62 + 1]), np.int64([2**62])).worst.distance == 1
    assert compare(np.int64([2**63 - 1]), np.int64([-(2**63)])).worst.distance == 2**64 - 1
    assert compare(np.uint8([0]), np.uint8([255]), Tolerance(atol=1)).worst.distance == 255
    assert not compare(np.int64([2**62 + 1]), np.uint64([2**62]), Tolerance(atol=0))


@pytest.mark.parametrize(
    ("dtype", "relaxed", "expected", "passes", "fails"),
    [
        (np.float32, False, 0, 0.99e-5, 1.01e-5),
        (np.float32, False, 1024, 1024 + 5 * 2**-13, 1024 + 6 * 2**-13),
        (np.float32, True, 1, 1 + 10 * 2**-10, 1 + 11 * 2**-10),
        (np.float16, False, 1, 1 + 10 * 2**-10, 1 + 11 * 2**-10),
        (np.int8, False, -128, -127, -126),
        (np.int32, True, 7, 8, 9),
    ],
)
def test_androids_rule(dtype, relaxed, expected, passes, fails):
    rule = Tolerance.android(ElementType.of(dtype), relaxed)

    assert compare(np.array(passes, dtype), np.array(expected, dtype), rule)
    assert not compare(np.array(fails, dtype), np.array(expected, dtype), rule)


def test_android_takes_any_nonzero_byte_as_true_and_no_infinity():
    assert_close(np.uint8([2, 0]).view(bool), [True, False], android=True)
    assert not compare(np.float32([np.inf]), np.float32([np.inf]), Tolerance.android(ElementType.FLOAT32))


def test_the_report_over_several_blocks():
    expected = np.ones((3, 200_000), np.float32)
    actual = expected.copy()
    actual[0, :2], actual[0, 5], actual[2, 7] = 1 + 2**-23, 1 + 2**-20, 1.5

    result = compare(np.asfortranarray(actual), expected)

    assert result.summary == (
        "2 of 600,000 elements differ (by 4 ULPs); "
        "worst at [2, 7]: 1.5 (0x3fc00000), expected 1.0 (0x3f800000), 4,194,304 ULPs apart"
    )
    assert result.histogram == {"0": 599_996, "1": 2, "5-16": 1, "2^16-2^24": 1}
    assert json.loads(json.dumps(result.as_json(), allow_nan=False))["max_error"] == 0.5


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "i4", "i8"])
def test_swapped_bytes_are_recognised_but_a_declared_order_is_no_mismatch(dtype):
    values = np.array([0, 1, 2, 3], dtype)

    assert compare(values.astype(values.dtype.newbyteorder("S")), values, EXACT)
    assert "look swapped" in str(compare(values.byteswap(), values))
    assert "look swapped" in str(compare(values, values.byteswap()))
    assert not compare(values + 7, values).looks_swapped


def test_a_wrong_value_is_not_called_swapped_because_it_would_turn_tiny():
    assert not compare(np.float32([1]), np.float32([0]), Tolerance(atol=1e-5)).looks_swapped


def test_shapes_and_types_must_agree():
    assert compare(np.ones(1), np.ones(3)).problem == "the shape is [1], expected [3]"
    assert "only atol and rtol" in compare(np.ones(1, "f2"), np.ones(1)).problem
    assert compare(np.float16([0.1]), np.float64([0.1]), Tolerance(rtol=1e-3))
    assert not compare(np.float16([0.1]), np.float64([0.1]), Tolerance(rtol=1e-5))


def test_strings_complex_numbers_scalars_and_empty_tensors():
    assert_close(np.array(["é", b"b"], object), np.array(["é", "b"]))
    assert "'a', expected 'b'" in str(compare(np.array(["a"]), np.array(["b"])))
    assert compare(np.complex64([1 + 2j]), np.complex64([1 + 3j])).worst.index == (0, 1)
    assert compare(np.array(1.0), np.array(2.0)).worst.index == ()
    assert_close(np.empty((0, 2)), np.empty((0, 2)))


@pytest.mark.parametrize("element", [e for e in ElementType if e > ElementType.BFLOAT16], ids=str)
def test_types_of_a_byte_or_less_are_exact(element):
    pytest.importorskip("ml_dtypes")
    values = np.float32([1, 2, 0.5]).astype(element.dtype)

    assert compare(values, values.copy())
    assert compare(values, values[::-1]).mismatches == 2


def test_assert_close_takes_lists_and_mappings():
    assert_close({"y": np.float32([0.1])}, {"y": [0.1]}, ulps=0)
    with pytest.raises(AssertionError, match="'y': is missing\n'z': is not expected"):
        assert_close({"z": [1]}, {"y": [1]})
    with pytest.raises(AssertionError):
        assert_close(np.int32([1]), [1.5])


@pytest.mark.parametrize("options", [{"ulps": -1}, {"atol": float("nan")}, {"android": True, "rtol": 1}])
def test_senseless_tolerances_are_refused(options):
    with pytest.raises(InvalidArgument):
        assert_close([1.0], [1.0], **options)
