import math

import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Activation, Builder, Op
from tests.ops.support import ALL, FLOAT32, FLOATS, INT32, LAYOUT, Variant, check, image, real, single_op, with_nchw

HARD, LINEAR, GAUSSIAN = range(3)


def pixels(values, variant, dtype=np.uint16):
    return real(values, variant=Variant("eighths", dtype, 0.125) if variant.scale else None)


def whole(values):
    return real(values, variant=INT32)


@pytest.mark.parametrize("variant", ALL, ids=str)
def test_boxes_are_moved_scaled_and_clipped_to_their_own_image(client, variant):
    boxes, sizes = pixels([[2, 2, 6, 10], [0, 0, 8, 4]], variant), pixels([[100, 100], [5, 9]], variant)
    deltas = real([[0.5, -0.25, 0, 0, 0, 0, 0.5, -1], [-0.25, 0, 0, 0, 0.5, 0.5, 0, 0]])
    wide, high = 2 * math.exp(0.5), 4 * math.exp(-1)

    gives = pixels([[4, 0, 8, 8, 4 - wide, 6 - high, 4 + wide, 6 + high], [0, 0, 6, 4, 4, 2, 9, 5]], variant)
    check(client, Op.AXIS_ALIGNED_BBOX_TRANSFORM, variant, boxes, deltas, [0, 1], sizes, gives=gives)


@pytest.mark.parametrize(
    ("box", "batch", "text"),
    [
        ([3, 0, 2, 1], 0, r"'boxes'.*for box 0, but needs x1 <= x2"),
        ([0, 0, 1, 1], 1, "'batches'.*from 0 to 0"),
        ([0, 0, 1, 1], -1, "has -1"),
    ],
)
def test_a_bad_box_is_refused(client, box, batch, text):
    with pytest.raises(errors.InvalidArgument, match=text):
        single_op(client, Op.AXIS_ALIGNED_BBOX_TRANSFORM, FLOAT32, real([box]), real([[0] * 4]), [batch], [[9.0, 9.0]])


# A and B share 2 of the 4 square pixels that they cover, and C is apart.
A, B, C = [0, 0, 3, 1], [1, 0, 4, 1], [8, 8, 9, 9]


@pytest.mark.parametrize("variant", ALL, ids=str)
@pytest.mark.parametrize(
    ("method", "scores", "boxes"),
    [(HARD, [8, 4], [A, C]), (LINEAR, [8, 4, 3], [A, C, B]), (GAUSSIAN, [8, 6 * math.exp(-0.25), 4], [A, B, C])],
)
def test_an_overlap_lowers_the_score_by_the_method(client, variant, method, scores, boxes):
    given = real([[9, 6], [9, 8], [9, 4]]), pixels([B * 2, A * 2, C * 2], variant), [3, 3, 3]

    gives = [real(scores), pixels(boxes, variant), whole([1] * len(scores)), whole([3] * len(scores))]
    check(client, Op.BOX_WITH_NMS_LIMIT, variant, *given, 1.0, -1, method, 0.5, 1.0, 1.0, gives=gives)


def test_hard_suppression_keeps_one_of_two_boxes_of_no_area(client):
    point = [2, 2, 2, 2]
    given = real([[9, 6], [9, 8], [9, 4]]), real([point * 2, point * 2, C * 2]), [0, 0, 0]

    gives = [real([8, 4]), real([point, C]), whole([1, 1]), whole([0, 0])]
    check(client, Op.BOX_WITH_NMS_LIMIT, FLOAT32, *given, 1.0, -1, HARD, 0.5, 1.0, 1.0, gives=gives)


def overlap(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def random_boxes(rng, *shape):
    corner = rng.integers(0, 10, (*shape, 2))
    return np.concatenate([corner, corner + rng.integers(4, 12, (*shape, 2))], axis=-1)


@pytest.mark.parametrize("seed", range(6))
def test_suppression_is_per_image_and_class_then_limited(client, seed):
    rng, method, limit = np.random.default_rng(seed), seed % 3, [-1, 7][seed % 2]
    scores, boxes, batches = (
        rng.random((30, 4)).astype(np.float32),
        random_boxes(rng, 30, 4),
        np.sort(rng.integers(0, 3, 30)),
    )
    decay = [lambda o: o < 0.37, lambda o: 1 - o * (o >= 0.37), lambda o: math.exp(-o * o / 0.5)][method]
    kept = []
    for batch in range(3):
        found = []
        for label in range(1, 4):
            pending = {
                row: scores[row, label] for row in range(30) if batches[row] == batch and scores[row, label] > 0.2
            }
            while pending:
                best = max(pending, key=pending.get)
                found.append((pending.pop(best), boxes[best, label], label, batch))
                pending = {row: s * decay(overlap(boxes[row, label], boxes[best, label])) for row, s in pending.items()}
                pending = {row: s for row, s in pending.items() if s >= 0.3}
        kept += sorted(sorted(found, key=lambda f: -f[0])[: limit if limit > 0 else None], key=lambda f: f[2])

    gives = [make(column) for make, column in zip((real, real, whole, whole), zip(*kept, strict=True), strict=True)]
    given = real(scores), real(boxes.reshape(30, 16)), batches, 0.2, limit, method, 0.37, 0.5, 0.3
    check(client, Op.BOX_WITH_NMS_LIMIT, FLOAT32, *given, gives=gives)


def test_no_boxes_at_all_flow_through_every_operation_that_takes_them(client):
    b = Builder()
    settings = 0.5, -1, HARD, 0.4, 1.0, 0.3
    _, boxes, _, batches = b.op(Op.BOX_WITH_NMS_LIMIT, b.input("scores", (1, 2)), [[0.0, 0, 1, 1] * 2], [0], *settings)
    moved = b.op(
        Op.AXIS_ALIGNED_BBOX_TRANSFORM, boxes, b.op(Op.MUL, boxes, [0.0], Activation.NONE), batches, [[4.0, 4.0]]
    )
    regions = b.op(Op.ROI_ALIGN, np.ones((1, 2, 2, 3)), moved, batches, 2, 2, 1.0, 1.0, 0, 0, False)
    again = b.op(Op.BOX_WITH_NMS_LIMIT, moved, b.op(Op.CONCATENATION, *[moved] * 4, 1), batches, *settings)

    with client.prepare(b.build(regions, *again)) as model:
        none, some = (model.run([np.float32([[0, score]])]).values() for score in (0.1, 0.9))

    assert [array.shape for array in none] == [(0, 2, 2, 3), (0,), (0, 4), (0,), (0,)]
    assert [array.shape for array in some] == [(1, 2, 2, 3), (2,), (2, 4), (2,), (2,)]


@pytest.mark.parametrize("variant", with_nchw(ALL), ids=str)
def test_proposals_are_anchors_on_a_grid_filtered_and_suppressed(client, variant):
    # Two rows of two cells, 4 by 2 pixels apart, each with a 6 by 2 anchor and one too small to keep.
    scores = image([[[[5, 9], [6, 9]], [[3, 9], [1, 9]]]])
    deltas = np.zeros((1, 2, 2, 8))
    deltas[0, 1, 0, :2] = 0.5, 1
    anchors, sizes = pixels([[0, 0, 6, 2], [0, 0, 1, 1]], variant, np.int16), pixels([[20, 9]], variant)

    # The first overlaps the second by 2 / 9, and the last does not make the best seven.
    gives = [real([6, 3]), pixels([[4, 0, 9, 2], [3, 4, 9, 6]], variant), whole([0, 0])]
    check(
        client,
        Op.GENERATE_PROPOSALS,
        variant,
        scores,
        image(deltas),
        anchors,
        sizes,
        2.0,
        4.0,
        7,
        0,
        0.2,
        1.0,
        LAYOUT,
        gives=gives,
    )


@pytest.mark.parametrize(("after", "min_size", "batches"), [(1, 0.0, [0, 1]), (-1, 0.0, [0, 0, 1, 1]), (0, 5.0, [])])
def test_proposals_are_limited_for_each_image(client, after, min_size, batches):
    given = real(np.ones((2, 1, 2, 1))), real(np.zeros((2, 1, 2, 4))), [[0.0, 0, 2, 2]], [[9.0, 9]] * 2

    _, boxes, found = single_op(
        client, Op.GENERATE_PROPOSALS, FLOAT32, *given, 4.0, 4.0, 0, after, 0.5, min_size, False
    )

    assert (found.tolist(), boxes.shape) == (batches, (len(batches), 4))


@pytest.mark.parametrize("variant", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("regular", "background", "scores", "rows", "classes"),
    [
        (True, True, [0.875, 0.75, 0.625], [0, 1, 2], [1, 2, 1]),
        (False, False, [0.875, 0.125, 0.625, 0.25, 0, 0], [0, 0, 2, 2, 3, 3], [0, 1, 0, 1, 0, 0]),
    ],
)
def test_detections_are_decoded_and_suppressed_by_class_or_together(
    client, variant, regular, background, scores, rows, classes
):
    given = real([[[1, 0.875, 0.125], [1, 0.5, 0.75], [1, 0.625, 0.25]]])
    deltas = real([[[0, 0, 0, 0, 7], [0, 1, 0, 0, 7], [2, 0, 0, 4, 7]]])
    anchors = real([[1, 2, 2, 4], [1, 2, 2, 4], [9, 9, 2, 2]])
    boxes = np.array([[0, 0, 2, 4], [0, 1, 2, 5], [10, 9 - math.exp(0.5), 12, 9 + math.exp(0.5)], [0] * 4])

    gives = [real([scores]), real([boxes[rows]]), whole([classes]), whole([np.count_nonzero(scores)])]
    settings = 2.0, 4.0, 1.0, 8.0, regular, 3, 2, 2, 0.375, 0.5, background
    check(client, Op.DETECTION_POSTPROCESSING, variant, given, deltas, anchors, *settings, gives=gives)
