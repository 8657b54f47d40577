"""Time each family of NNAPI operations at a realistic size: `python -m tests.ops.costs [NAME ...]`.

Each runs alone, in process, on one thread. Exits 1 if the lines of Python that one executes outnumber half of its
elements, which is how a loop per element would show.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

from nnservice.engines import Options, open_onnx
from nnservice.engines.nnapi import open_nnapi
from nnservice.model import Op, OperandType
from tests.ops.support import (
    FLOAT16,
    FLOAT32,
    INT32,
    NONE,
    QUANT8,
    RELU6,
    SAME,
    SIGNED,
    Variant,
    build,
    image,
    raw,
    real,
)

rng = np.random.default_rng(0)
STATE16 = Variant("int16", np.int16, 2**-11)
TANH = 4


def noise(*shape):
    return rng.standard_normal(shape, np.float32) * 0.1


def weights(*shape):
    return real(noise(*shape), constant=True)


def boxes(*shape):
    corners = rng.uniform(0, 400, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(16, 200, (*shape, 2))], -1)


def zeros(count):
    return np.zeros(count, int)


def case(op, *inputs, variant=FLOAT32, out=None):
    return op, variant, inputs, out


def products():
    x = image(noise(1, 56, 56, 64) * 50)
    for variant in FLOAT32, FLOAT16, QUANT8:
        bias = raw(zeros(64), np.int32, scale=variant.scale**2) if variant.scale else weights(64)
        yield case(
            Op.CONV_2D, x, real(noise(64, 3, 3, 64) * 50, constant=True), bias, SAME, 1, 1, RELU6, variant=variant
        )
        yield case(Op.DEPTHWISE_CONV_2D, x, weights(1, 3, 3, 64), bias, SAME, 1, 1, 1, RELU6, variant=variant)
    yield case(Op.GROUPED_CONV_2D, x, weights(64, 3, 3, 16), weights(64), SAME, 1, 1, 4, NONE, False)
    yield case(Op.TRANSPOSE_CONV_2D, x, weights(32, 4, 4, 64), weights(32), [1, 112, 112, 32], SAME, 2, 2, NONE, False)
    yield case(Op.FULLY_CONNECTED, real(noise(32, 1024)), weights(1000, 1024), weights(1000), NONE)
    yield case(Op.BATCH_MATMUL, real(noise(12, 128, 64)), real(noise(12, 128, 64)), False, True)


def images():
    x = image(noise(1, 56, 56, 64) * 50)
    for variant in FLOAT32, QUANT8:
        for op in Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D:
            yield case(op, x, SAME, 2, 2, 3, 3, NONE, variant=variant)
        for op in Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR:
            yield case(op, x, 112, 112, False, variant=variant)
    yield case(Op.L2_POOL_2D, x, SAME, 2, 2, 3, 3, NONE)
    yield case(Op.DEPTH_TO_SPACE, x, 2)
    yield case(Op.SPACE_TO_BATCH_ND, x, [2, 2], [[1, 1], [1, 1]])
    yield case(Op.CHANNEL_SHUFFLE, x, 4, 3)
    yield case(Op.LOCAL_RESPONSE_NORMALIZATION, x, 2, 1.0, 1e-4, 0.75)
    yield case(Op.INSTANCE_NORMALIZATION, x, 1.0, 0.0, 1e-5, False)


def tensors():
    x, logits = real(noise(1, 56, 56, 64) * 50), real(noise(64, 1000) * 50)
    for variant in FLOAT32, SIGNED:
        yield case(Op.ADD, x, x, RELU6, variant=variant)
        yield case(Op.HARD_SWISH, x, variant=variant)
        yield case(Op.SOFTMAX, logits, 1.0, variant=variant)
        yield case(Op.MEAN, x, [1, 2], 0, variant=variant)
        yield case(Op.CONCATENATION, x, x, 3, variant=variant)
    yield case(Op.LOGISTIC, x)
    yield case(Op.PRELU, x, weights(64))
    yield case(Op.LESS, x, x)
    yield case(Op.DIV, x, x, NONE, variant=INT32)
    yield case(Op.QUANTIZE, x, out=QUANT8)
    yield case(Op.DEQUANTIZE, x, variant=QUANT8)
    yield case(Op.L2_NORMALIZATION, x)
    yield case(Op.REDUCE_MAX, x, [3], False)
    yield case(Op.ARGMAX, x, 3)
    yield case(Op.TOPK_V2, logits, 5)
    yield case(Op.TRANSPOSE, x, [0, 3, 1, 2])
    yield case(Op.STRIDED_SLICE, x, zeros(4), zeros(4), [1, 2, -1, 1], 15, 15, 0)
    yield case(Op.REVERSE, x, [3])
    for op, mode in (Op.PAD, []), (Op.MIRROR_PAD, [0]):
        yield case(op, x, [[0, 0], [2, 2], [2, 2], [0, 0]], *mode)
    yield case(Op.GATHER, weights(30000, 384), 0, real(rng.integers(0, 30000, 512), variant=INT32))


def recurrent(units=256):
    row, steps = real(noise(1, units)), real(noise(100, 1, units))
    matrix, vector = weights(units, units), weights(units)
    gates = [*[matrix] * 8, *[None] * 3, *[vector] * 4, None, None, row, row, TANH, 0.0, 0.0]
    yield case(Op.LSTM, row, *gates)
    yield case(Op.UNIDIRECTIONAL_SEQUENCE_LSTM, steps, *gates, True, *[None] * 4)
    yield case(Op.UNIDIRECTIONAL_SEQUENCE_RNN, steps, matrix, matrix, vector, row, TANH, 1)
    yield case(Op.SVDF, row, weights(512, units), weights(512, 32), vector, real(noise(1, 512 * 32)), 2, 1)
    state, norms = real(noise(1, units), variant=STATE16), [real(noise(units), variant=STATE16, constant=True)] * 4
    signed = raw(rng.integers(-127, 127, (units, units)), np.int8, type=OperandType.TENSOR_QUANT8_SYMM, scale=0.005)
    gates = [*[signed] * 8, *[None] * 3, *[zeros(units)] * 4, signed, None, row, state, *norms, 0.0, 0.0]
    yield case(Op.QUANTIZED_LSTM, row, *gates, *[0.01] * 4, 0, 0.01, variant=SIGNED)
    unsigned = raw(rng.integers(0, 255, (units, units)), np.uint8, scale=2**-8, zero_point=128)
    gates = [*[unsigned] * 8, *[raw(zeros(units), np.int32, scale=2**-15)] * 4]
    yield case(Op.QUANTIZED_16BIT_LSTM, row, *gates, state, row, variant=QUANT8.quantized(1 / 128, 128))


def detection():
    features, regions, size = image(noise(1, 38, 50, 256)), [real(boxes(300)), zeros(300)], [[600.0, 800.0]]
    yield case(Op.ROI_ALIGN, features, *regions, 7, 7, 16.0, 16.0, 2, 2, False)
    yield case(Op.ROI_POOLING, features, *regions, 7, 7, 16.0, 16.0, False)
    yield case(Op.AXIS_ALIGNED_BBOX_TRANSFORM, regions[0], real(noise(300, 324)), zeros(300), size)
    scored = real(rng.random((300, 81)) ** 8), real(boxes(300, 81).reshape(300, -1)), zeros(300)
    yield case(Op.BOX_WITH_NMS_LIMIT, *scored, 0.05, 100, 2, 0.5, 0.5, 0.001)
    anchors = image(rng.random((1, 38, 50, 15))), image(noise(1, 38, 50, 60)), real(boxes(15) - 200)
    yield case(Op.GENERATE_PROPOSALS, *anchors, size, 16.0, 16.0, 6000, 300, 0.7, 4.0, False)
    anchors = real(rng.random((1, 1917, 91)) ** 8), real(noise(1, 1917, 4)), real(rng.random((1917, 4)))
    yield case(Op.DETECTION_POSTPROCESSING, *anchors, 10.0, 10.0, 5.0, 5.0, False, 100, 1, 100, 0.05, 0.6, False)
    yield case(Op.HEATMAP_MAX_KEYPOINT, image(noise(20, 56, 56, 17)), real(boxes(20)), False)


def lookup():
    keys, table = real(rng.integers(0, 30000, 512), variant=INT32), weights(30000, 384)
    yield case(Op.EMBEDDING_LOOKUP, keys, table)
    yield case(Op.HASHTABLE_LOOKUP, keys, np.arange(30000) * 2, table)
    yield case(Op.LSH_PROJECTION, weights(80, 14), real(rng.integers(0, 999, (256, 64)), variant=INT32), None, 3)
    yield case(Op.RANDOM_MULTINOMIAL, real(noise(8, 32000)), 16, [1, 2])


def cases() -> Iterator[tuple]:
    for family in products, images, tensors, recurrent, detection, lookup:
        yield from family()


def cpu_seconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


def python_lines(call: Callable[[], object]) -> int:
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return count


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.ops.costs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only operations whose names contain one of these")
    parser.add_argument("--engine", default="")
    args, loops = parser.parse_args(), False
    print(
        "| Operation | Type | First input | Elements | µs | Lines of Python |\n| --- | --- | --- | ---: | ---: | ---: |"
    )
    for op, variant, inputs, out in cases():
        if args.names and not any(name in str(op) for name in args.names):
            continue
        model, request = build(op, variant, *inputs, out=out)
        session = open_nnapi(model, Options(engine=args.engine), open_onnx)
        outputs = [np.empty_like(result, order="C") for result in session.run(request)]
        run = session.bind([np.ascontiguousarray(x) for x in request], [lambda _, y=y: y for y in outputs])
        seconds = np.median([cpu_seconds(run) for _ in range(15)])
        constants = sum(np.prod(operand.dims, dtype=int) for operand in model.main.operands if operand.data is not None)
        elements, lines = constants + sum(array.size for array in (*request, *outputs)), python_lines(run)
        loops |= lines > elements / 2
        first = "x".join(map(str, request[0].shape))
        print(f"| `{op}` | {variant} | {first} | {elements:,} | {seconds * 1e6:,.0f} | {lines:,} |", flush=True)
    return int(loops)


if __name__ == "__main__":
    sys.exit(main())
