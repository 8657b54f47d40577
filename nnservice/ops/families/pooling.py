"""Pooling. Padding takes no part in any result."""

from typing import Any

from nnservice.model import Op
from nnservice.ops.declare import ACTIVATION, FLOAT, KEPT, LAYOUT, QUANT8, image, operation, scalar, trailing
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require
from nnservice.ops.window import EXPLICIT_PADDING, IMPLICIT_PADDING, STRIDES, Window, pair, slide


def pooling_window(x: Value, **settings: Any) -> Window:
    """Cut down by the cells that lie in the padding at every position, so that an enormous window costs nothing."""
    window = slide(x, pair("filter", settings), settings)
    axes = []
    for axis, sides in enumerate((("pad_top", "pad_bottom"), ("pad_left", "pad_right"))):
        size, before, extent = window.size[axis], window.before[axis], x.shape[2 + axis]
        for side, amount in zip(sides, (before, window.after[axis]), strict=True):
            require(amount < size, side, f"is {amount}, but must be less than the filter's {size}")
        travel = (window.output[axis] - 1) * window.strides[axis]
        start, stop = max(-before, -travel), min(size - before, extent)
        axes.append((stop - start, -start, max(travel + stop - extent, 0)))
    size_, before_, after_ = zip(*axes, strict=True)
    return Window(size_, window.strides, window.dilations, before_, after_, window.output)


_SETTINGS = [*STRIDES, scalar("filter_width", least=1), scalar("filter_height", least=1), ACTIVATION, trailing(LAYOUT)]
_POOLING = {
    "inputs": [image("x"), *EXPLICIT_PADDING, *_SETTINGS],
    "alternative": [image("x"), IMPLICIT_PADDING, *_SETTINGS],
    "outputs": [image("y", quantization=KEPT)],
    "derive": {"window": pooling_window},
    "shape": lambda x, window: (*x.shape[:2], *window.output),
}


def _average(g: Graph, x: Term, shape: tuple[int, ...], window: Window) -> Term:
    if window.size == shape[2:] and window.output == (1, 1):
        return g.op("GlobalAveragePool", x)
    return g.op("AveragePool", x, **window.attributes())


@operation(Op.AVERAGE_POOL_2D, types=FLOAT | QUANT8, **_POOLING)
def average_pool_2d(g: Graph, x: Value, window: Window) -> Term:
    return _average(g, x, x.shape, window)


@operation(Op.L2_POOL_2D, types=FLOAT, **_POOLING)
def l2_pool_2d(g: Graph, x: Value, window: Window) -> Term:
    return g.op("Sqrt", _average(g, g.op("Mul", x, x), x.shape, window))


@operation(Op.MAX_POOL_2D, types=FLOAT | QUANT8, **_POOLING)
def max_pool_2d(g: Graph, x: Value, window: Window) -> Term:
    return g.op("MaxPool", x, **window.attributes())
