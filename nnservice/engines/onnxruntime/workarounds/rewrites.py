"""Optimisers that also fire on graphs which they do not fit.

Earlier optimisers fold constants and drop idle nodes, and so complete patterns that the model does not show. A test
here therefore starts from a node that the pattern cannot lack, and lets the optimiser be only if all around it fits.
"""

from onnx import NodeProto, TensorProto

from nnservice.engines.onnx.scope import REARRANGING, Scope, attribute, operand
from nnservice.engines.onnxruntime.workarounds.table import disables

_GELU = ("GeluFusionL1", "GeluFusionL2", "BiasGeluFusion", "FastGeluFusion", "QuickGeluFusion")


def _other(node: NodeProto, writer: NodeProto, scope: Scope) -> str:
    """The operand of a binary node that does not come from this writer."""
    return node.input[1] if scope.origin(node.input[0]) == scope.origin(writer.output[0]) else node.input[0]


@disables("DivMulFusion", at=("Div",))
def reciprocal_times(node: NodeProto, scope: Scope) -> bool:
    """1 / x * y becomes y / x for integers too: 1 / 3 * 20 is 6. With floats, a 1 of a higher rank loses its axes."""
    return True


@disables("ExpandElimination", at=("Expand",))
def expand_to_nothing(node: NodeProto, scope: Scope) -> bool:
    """An Expand of shape [2, 1] to [2, 0] is dropped."""
    shape = scope.constant(operand(node, 1))
    return shape is None or not shape.all()


@disables("MatmulTransposeFusion", at=("MatMul",))
def transposed_product(node: NodeProto, scope: Scope) -> bool:
    """The transpose of [[0, 1, 2], [3, 4, 5]] times the vector [1, 10] is [10, 32, 54], not [30, 41, 52].

    In float16, a Transpose that moves the batch axis crashes the process.
    """
    return min(map(scope.least_rank, node.input)) < 2 or scope.element(node.input[0]) == TensorProto.FLOAT16


@disables(*_GELU, at=("Erf", "Tanh", "Sigmoid"))
def gelu_of_a_scalar(node: NodeProto, scope: Scope) -> bool:
    """The tanh form of GELU fails on a scalar, and a constant of shape [1] in any form no longer makes it a vector."""
    pending, seen = [node.input[0]], set[str]()
    while pending and len(seen) < 8:  # the longest form has 7 nodes before its curve
        name = scope.origin(pending.pop())
        if name in seen or scope.constant(name) is not None:
            continue
        if not scope.least_rank(name):
            return True
        seen.add(name)
        if (writer := scope.writer(name)) is not None and writer.op_type in ("Mul", "Div", "Add", "Pow"):
            shapes = [scope.shape(each) or () for each in writer.input]
            pending += writer.input if all(set(shape) <= {1} for shape in shapes) else ()
    return False


@disables("LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion", at=("Sqrt",))
def not_a_layer_norm(node: NodeProto, scope: Scope) -> bool:
    """mean - x is computed as x - mean, and deviation / x as x / deviation. Some other near misses do not load."""
    near = scope.source(node.input[0], "Add", REARRANGING)
    if not any(scope.source(name, "ReduceMean", REARRANGING) for name in (near or node).input):
        return False
    if (total := scope.source(node.input[0], "Add")) is None:
        return True
    variance = scope.source(total.input[0], "ReduceMean")
    square = variance and scope.source(variance.input[0], "Pow")
    if not (variance and square and _is_scalar(total.input[1], scope) and _is_scalar(square.input[1], scope, 2)):
        return True
    centred = scope.origin(square.input[0])
    if not _over_last_axis(variance, scope) or not _is_centred(centred, scope):
        return True
    readers = scope.readers(node)
    if len(readers) != 1 or readers[0].op_type not in ("Div", "Reciprocal"):
        return True
    normalized = readers[0]
    if normalized.op_type == "Reciprocal" or _is_scalar(normalized.input[0], scope, 1):
        if len(readers := scope.readers(normalized)) != 1 or readers[0].op_type != "Mul":
            return True
        numerator, normalized = _other(readers[0], normalized, scope), readers[0]
    else:
        numerator = normalized.input[0]
    if not _are_same(scope.origin(numerator), centred, scope):
        return True
    width = (scope.shape(centred) or (None,))[-1]
    for scaling in (reader for reader in scope.readers(normalized) if reader.op_type == "Mul"):
        weights = [_other(scaling, normalized, scope)]
        if scope.source(centred, "Sub"):
            weights += [_other(each, scaling, scope) for each in scope.readers(scaling) if each.op_type == "Add"]
        if not _are_rows(weights, width, scope):
            return True
    return False


def _is_scalar(name: str, scope: Scope, value: float | None = None) -> bool:
    number = scope.number(name)
    return number is not None and value in (None, number) and scope.least_rank(name) <= 1


def _are_rows(names: list[str], width: int | None, scope: Scope) -> bool:
    """Whether each has a value for every index of the last axis. Where that is not known, they must agree."""
    shapes = {scope.shape(name) for name in names}
    shape = shapes.pop()
    if shapes or shape is None or len(shape) != 1:
        return False
    return (shape[0] or 0) > 1 and width in (None, shape[0])


def _over_last_axis(mean: NodeProto, scope: Scope) -> bool:
    given = scope.constant(operand(mean, 1))
    axes = attribute(mean, "axes") if given is None else given.tolist()
    shape = scope.shape(mean.input[0])
    return bool(attribute(mean, "keepdims", 1)) and axes in ([-1], [len(shape or ()) - 1])


def _is_centred(name: str, scope: Scope) -> bool:
    """True also where no mean is subtracted at all, as in an RMS norm."""
    difference = scope.source(name, "Sub")
    if difference is None or not any(scope.source(each, "ReduceMean") for each in difference.input):
        return True
    mean = scope.source(difference.input[1], "ReduceMean")
    return bool(mean and _over_last_axis(mean, scope) and _are_same(mean.input[0], difference.input[0], scope))


def _are_same(a: str, b: str, scope: Scope) -> bool:
    """Old exporters subtract the mean twice."""
    first, second = scope.source(a, "Sub"), scope.source(b, "Sub")
    return scope.origin(a) == scope.origin(b) or bool(first and second and first.input == second.input)


@disables("SkipLayerNormFusion", "EmbedLayerNormFusion", at=("LayerNormalization",))
def not_a_row_norm(node: NodeProto, scope: Scope) -> bool:
    """After an Add, a LayerNormalization's axis is ignored, and a bias of one element fails when it runs."""
    shape = scope.shape(node.input[0]) or (None,)
    over_last_axis = attribute(node, "axis", -1) == -1 or attribute(node, "axis") == len(shape) - 1 > 0
    return not (over_last_axis and _are_rows([name for name in node.input[1:] if name], shape[-1], scope))


@disables("AttentionFusion", at=("Softmax",))
def mask_of_any_numbers(node: NodeProto, scope: Scope) -> bool:
    """(1 - mask) * -10000 is taken to choose keys, also where the mask is [1, 2] and so weights them."""
    total = scope.source(node.input[0], "Add")
    products = filter(None, (scope.source(name, "Mul") for name in (total.input if total else ())))
    return any(scope.source(name, "Sub") for product in products for name in product.input)
