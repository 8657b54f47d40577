"""Where the reference engine departs from `onnx.reference`."""

import math

import numpy as np
import pytest

from tests.engines.models import floats, load, parse


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("pads=[0,0,1,1]", [[5, 6, 6], [5, 6, 6]]),
        ("pads=[1,0,0,0]", [[2, 3], [5, 6]]),
        ('auto_pad="SAME_UPPER"', [[5, 6, 6], [5, 6, 6]]),
        ('auto_pad="SAME_LOWER"', [[1, 2, 3], [4, 5, 6]]),
        ('auto_pad="SAME_LOWER", strides=[2,2]', [[4, 6]]),
        ('auto_pad="VALID"', [[5, 6]]),
    ],
)
def test_max_pool_pads_the_right_sides(attributes, expected):
    model = parse(f"(float[1,1,2,3] x) => (float[1,1,?,?] y) {{ y = MaxPool<kernel_shape=[2,2], {attributes}>(x) }}")
    (y,) = load(model, engine="reference").run([floats([[1, 2, 3], [4, 5, 6]])[None]])
    assert np.array_equal(y[0, 0], expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = ReduceMean(x)", [2**60 + 2]),
        ("y = ReduceL2(x)", [math.isqrt((2**60 + 1) ** 2 + (2**60 + 3) ** 2)]),
        ("y = Pow(x, one)", [2**60 + 1, 2**60 + 3]),
        ("y = Resize(x, , two)", [2**60 + 1, 2**60 + 1, 2**60 + 3, 2**60 + 3]),
    ],
)
def test_integers_do_not_pass_through_floats(body, expected):
    model = parse(f"(int64[2] x) => (int64[] y) {{ {body} }}", one=floats(1), two=floats(2))
    assert load(model, engine="reference").run([np.array([2**60 + 1, 2**60 + 3])])[0].tolist() == expected
