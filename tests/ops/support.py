"""One operation, run through a client in each type and layout.

Tests give real numbers. A variant turns those marked `real` or `image` into its own type and layout, and back.
"""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from nnservice.model import Builder, Operand, OperandType
from nnservice.model.builder import describe

LAYOUT = object()  # stands for the variant's layout flag
NONE, RELU, RELU1, RELU6 = range(4)
SAME, VALID = 1, 2


@dataclass(frozen=True)
class Variant:
    name: str
    dtype: type = np.float32
    scale: float = 0.0
    zero_point: int = 0
    nchw: bool = False
    late: bool = False  # every operand comes with the request, and no tensor's rank is declared

    def __str__(self):
        return self.name

    def encode(self, values):
        stored = np.asarray(values, np.float64)
        if self.scale:
            limits = np.iinfo(self.dtype)
            stored = np.clip(np.rint(stored / self.scale) + self.zero_point, limits.min, limits.max)
        return stored.astype(self.dtype)

    def decode(self, stored):
        return (stored.astype(np.float64) - self.zero_point) * (self.scale or 1)

    def quantized(self, scale, zero_point):
        """With this scale and unsigned zero point, if it is quantised at all."""
        offset = 128 * (self.dtype is np.int8)
        return replace(self, scale=float(np.float32(scale)), zero_point=zero_point - offset) if self.scale else self

    def operand(self, shape=None):
        return describe(shape, self.dtype, self.scale, self.zero_point)


FLOAT32 = Variant("float32")
FLOAT16 = Variant("float16", np.float16)
INT32 = Variant("int32", np.int32)
BOOL8 = Variant("bool", np.bool_)
QUANT8 = Variant("quant8", np.uint8, 0.25, 120)  # holds -30 to 33.75
SIGNED = Variant("signed", np.int8, 0.25, -8)
LATE = Variant("late", late=True)
FLOATS = [FLOAT32, FLOAT16, LATE]
ALL = [*FLOATS, QUANT8, SIGNED, replace(SIGNED, name="signed-late", late=True)]


def with_nchw(variants):
    return [*variants, *(replace(variant, name=f"{variant}-nchw", nchw=True) for variant in variants)]


def cases(table):
    """Rows of an operation, its variants and more, as one set of parameters for each variant."""
    return [pytest.param(op, v, *rest, id=f"{op}-{v}") for op, variants, *rest in table for v in variants]


@dataclass(frozen=True)
class Tensor:
    values: np.ndarray
    is_image: bool = False
    constant: bool = False
    variant: Variant | None = None


def real(values, **options):
    """A tensor of the variant's type, unless given another. It comes with the request, unless `constant`."""
    return Tensor(np.asarray(values), **options)


def image(values, **options):
    """The same, written in NHWC order. A matrix is one image of one channel."""
    values = np.asarray(values)
    return Tensor(values[None, :, :, None] if values.ndim == 2 else values, is_image=True, **options)


@dataclass(frozen=True)
class Raw:
    """Stored values with a type of their own: the arguments of `Builder.constant`."""

    values: np.ndarray
    options: dict


def raw(values, dtype, **quantization):
    return Raw(np.asarray(values, dtype), quantization)


def build(op, variant, *inputs, out=None):
    """The model and its request. `out` is a variant or an operand, or a list of them, for the outputs' types."""
    b, request, handles = Builder(), [], []
    for given in inputs:
        given = variant.nchw if given is LAYOUT else given
        if given is None or isinstance(given, Operand):
            handles.append(given and b.add(given))
            continue
        values, options, constant = _stored(given, variant)
        if constant and not variant.late:
            handles.append(b.constant(values, **options))
            continue
        operand = describe(values.shape, options.pop("dtype", values.dtype), **options)
        hidden = variant.late and values.ndim and operand.channel_scales is None
        handles.append(b.input(f"in{len(request)}", None if hidden else values.shape, operand.type, **options))
        request.append(values)
    if out is not None:
        out = [o.operand() if isinstance(o, Variant) else o for o in (out if isinstance(out, list) else [out])]
    results = b.op(op, *handles, out=out)
    return b.build(*(results if isinstance(results, tuple) else [results])), request


def _stored(given, variant):
    if isinstance(given, Tensor):
        own = given.variant or variant
        values = given.values.transpose(0, 3, 1, 2) if given.is_image and variant.nchw else given.values
        return own.encode(values), {"scale": own.scale, "zero_point": own.zero_point}, given.constant
    if isinstance(given, Raw):
        options = dict(given.options)
        if "type" in options:
            options["dtype"] = OperandType(options.pop("type"))
        return given.values, options, True
    values = np.asarray(given)
    narrow = {"f": np.float16 if variant.dtype is np.float16 else np.float32, "i": np.int32}
    return values.astype(narrow.get(values.dtype.kind, values.dtype)), {}, True


def single_op(client, op, variant, *inputs, out=None, **options):
    """The operation's outputs as they are stored. `options` are those of `prepare`."""
    model, request = build(op, variant, *inputs, out=out)
    with client.prepare(model, **options) as prepared:
        return list(prepared.run(request).values())


def check(client, op, variant, *inputs, gives, **options):
    """`gives` is a `real` or an `image`, or a list of them. A quantised result must be the nearest that there is."""
    expected = gives if isinstance(gives, list) else [gives]
    kinds = [tensor.variant or variant for tensor in expected]
    results = single_op(client, op, variant, *inputs, out=kinds, **options)
    for stored, tensor, kind in zip(results, expected, kinds, strict=True):
        assert stored.dtype == kind.dtype
        actual = kind.decode(stored.transpose(0, 2, 3, 1) if tensor.is_image and variant.nchw else stored)
        wanted = tensor.values.astype(np.float64)
        if kind.scale:
            wanted = np.clip(wanted, *kind.decode(kind.encode([-np.inf, np.inf])))
            atol, rtol = kind.scale * 0.501, 0
        else:
            atol, rtol = {np.float32: (1e-5, 5 * 2**-23), np.float16: (5 * 2**-10,) * 2}.get(kind.dtype, (0, 0))
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, atol=atol, rtol=rtol)
