import math

import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Op
from tests.ops.support import ALL, FLOAT32, LAYOUT, check, image, real, single_op, with_nchw
from tests.ops.test_detection import pixels

RAMP = np.arange(16).reshape(4, 4)  # 4y + x, so the mean over an area is the value at its centre
VARIANTS = with_nchw(ALL)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_roi_align_averages_each_bin(client, variant):
    boxes = pixels([[2, 0, 6, 8]], variant)  # x from 1 to 3 and y from 0 to 2 on the map

    gives = image([[3.5, 4.5], [7.5, 8.5]], variant=variant.quantized(0.125, 10))
    check(client, Op.ROI_ALIGN, variant, image(RAMP), boxes, [0], 2, 2, 4.0, 2.0, 2, 0, LAYOUT, gives=gives)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_roi_pooling_rounds_its_box_and_gives_zero_off_the_map(client, variant):
    boxes = pixels([[1, 0, 4, 2], [6, 6, 8, 8]], variant)  # cells 1 to 2 by 0 to 1; then 3 to 4 by 3 to 4

    gives = image(np.reshape([[-19, -18, -15, -14], [-5, 0, 0, 0]], (2, 2, 2, 1)))
    check(client, Op.ROI_POOLING, variant, image(RAMP - 20), boxes, [0, 0], 2, 2, 2.0, 2.0, LAYOUT, gives=gives)


def random_regions(seed):
    rng = np.random.default_rng(seed)
    height, width, count = *rng.integers(1, 12, 2), rng.choice([1, 5, 70])
    ends = np.sort(rng.integers(0, np.array([width, height]) * 8 + 1, (count, 2, 2)) / 8, axis=1)
    return rng, rng.integers(-9, 9, (2, height, width, 3)), ends.reshape(count, 4), rng.integers(0, 2, count)


def bilinear(plane, y, x):
    rows = np.maximum(1 - abs(np.arange(plane.shape[0]) - min(y, plane.shape[0] - 1)), 0)
    columns = np.maximum(1 - abs(np.arange(plane.shape[1]) - min(x, plane.shape[1] - 1)), 0)
    return np.einsum("y,x,yxc", rows, columns, plane)


@pytest.mark.parametrize("seed", range(8))
def test_roi_align_is_the_mean_of_bilinear_samples(client, seed):
    rng, x, boxes, batches = random_regions(seed)
    (height, width), (samples_y, samples_x) = rng.integers(1, 4, 2).tolist(), rng.integers(0, 3, 2).tolist()

    def points(start, end, bins, samples, n):
        step = max(end - start, 1) / bins
        count = samples or math.ceil(step)
        return [start + step * (n + (k + 0.5) / count) for k in range(count)]

    y = np.empty((len(boxes), height, width, 3))
    for n, i, j in np.ndindex(y.shape[:3]):
        x1, y1, x2, y2 = boxes[n]
        rows, columns = points(y1, y2, height, samples_y, i), points(x1, x2, width, samples_x, j)
        y[n, i, j] = np.mean([bilinear(x[batches[n]], row, column) for row in rows for column in columns], axis=0)

    given = image(x / 8), real(boxes * [2, 4, 2, 4]), batches, height, width, 4.0, 2.0, samples_y, samples_x, LAYOUT
    check(client, Op.ROI_ALIGN, with_nchw([FLOAT32])[seed % 2], *given, gives=image(y / 8))


@pytest.mark.parametrize("seed", range(8))
def test_roi_pooling_is_the_maximum_of_each_bin(client, seed):
    rng, x, boxes, batches = random_regions(seed)
    height, width = rng.choice([1, 2, 4], 2).tolist()

    def cells(start, end, bins, n):
        start, size = int(start + 0.5), int(end + 0.5) - int(start + 0.5) + 1
        return slice(start + size * n // bins, start + math.ceil(size * (n + 1) / bins))

    y = np.empty((len(boxes), height, width, 3))
    for n, i, j in np.ndindex(y.shape[:3]):
        x1, y1, x2, y2 = boxes[n]
        area = x[batches[n], cells(y1, y2, height, i), cells(x1, x2, width, j)]
        y[n, i, j] = area.max(axis=(0, 1)) if area.size else 0

    given = image(x), real(boxes * [2, 4, 2, 4]), batches, height, width, 4.0, 2.0, LAYOUT
    check(client, Op.ROI_POOLING, with_nchw([FLOAT32])[seed % 2], *given, gives=image(y))


@pytest.mark.parametrize(
    ("box", "stride", "samples", "text"),
    [
        ([0, 0, 9, 4], 2.0, 1, "must lie in the image, 8 wide and 8 high"),
        ([-1, 0, 4, 4], 2.0, 1, "must lie in the image"),
        ([0, 0, math.nan, 4], 2.0, 1, "needs x1 <= x2"),
        ([0, 0, 4, 4], 0.0, 1, "'stride_y'.*must be above 0"),
        ([0, 0, 4, 4], 2.0, 2**31 - 1, "'samples_y'.*the limit for 2 bins is 32768"),
    ],
)
def test_a_region_that_cannot_be_read_is_refused(client, box, stride, samples, text):
    with pytest.raises(errors.InvalidArgument, match=text):
        single_op(client, Op.ROI_ALIGN, FLOAT32, image(RAMP), real([box]), [0], 2, 2, stride, 2.0, samples, 1, False)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_keypoint_is_the_peak_between_the_cells(client, variant):
    y, x = np.mgrid[:4, :4]
    bowl = 20 - 4 * (x - 1.25) ** 2 - 4 * (y - 1.75) ** 2 - 4 * (x - 1.25) * (y - 1.75)
    corner = 3 - (x - 3) ** 2 - y**2  # mirroring makes the corner itself the peak
    flat = np.full((4, 4), 2)
    heatmaps, boxes = image(np.stack([bowl, corner, flat], axis=-1)[None]), pixels([[10, 20, 18, 36]], variant)

    gives = [real([[20, 3, 2]]), pixels([[[13.5, 29], [17, 22], [11, 22]]], variant)]
    check(client, Op.HEATMAP_MAX_KEYPOINT, variant, heatmaps, boxes, LAYOUT, gives=gives)
