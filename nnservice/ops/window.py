"""The sliding window of a convolution or a pooling, from either form of padding."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from nnservice.model import Padding
from nnservice.ops.declare import scalar
from nnservice.ops.value import Value, require

Pair: TypeAlias = tuple[int, int]
"""Height, then width."""

EXPLICIT_PADDING = [scalar(f"pad_{side}", least=0) for side in ("left", "right", "top", "bottom")]
IMPLICIT_PADDING = scalar("padding", choices=list(Padding))
STRIDES = [scalar("stride_width", least=1), scalar("stride_height", least=1)]
DILATIONS = [scalar("dilation_width", least=1, default=1), scalar("dilation_height", least=1, default=1)]


@dataclass(frozen=True)
class Window:
    size: Pair
    strides: Pair
    dilations: Pair
    before: Pair
    after: Pair
    output: Pair

    def attributes(self) -> dict[str, Any]:
        return {"kernel_shape": self.size, "strides": self.strides, "pads": (*self.before, *self.after)}


def pair(name: str, settings: dict[str, Any]) -> Pair:
    return settings.get(f"{name}_height", 1), settings.get(f"{name}_width", 1)


def margins(settings: dict[str, Any], axis: int, extent: int, span: int) -> Pair:
    """The padding before and after one axis, for a window that covers `span`. SAME's second may be negative."""
    if settings["padding"] is None:
        before, after = (("pad_top", "pad_bottom"), ("pad_left", "pad_right"))[axis]
        return settings[before], settings[after]
    stride = pair("stride", settings)[axis]
    total = (extent - 1) // stride * stride + span - extent if settings["padding"] == Padding.SAME else 0
    return max(total, 0) // 2, total - max(total, 0) // 2


def require_image(x: Value) -> None:
    require(all(x.shape[1:]), x, "has no height, width or channels, but only its batch may be empty")


def slide(x: Value, size: Pair, settings: dict[str, Any]) -> Window:
    require_image(x)
    strides, dilations = pair("stride", settings), pair("dilation", settings)
    axes = []
    for axis, (name, extent) in enumerate(zip(("height", "width"), x.shape[2:], strict=True)):
        span = (size[axis] - 1) * dilations[axis] + 1
        before, after = margins(settings, axis, extent, span)
        padded = before + extent + max(after, 0)
        require(padded >= span, x, f"has {name} {padded} with its padding, but the window needs {span}")
        axes.append((before, max(after, 0), (padded - span) // strides[axis] + 1))
    return Window(size, strides, dilations, *zip(*axes, strict=True))
