"""A NaN never turns into a number.

OpenVINO's Relu gives 0 for NaN, its Exp infinity, and its ReduceMax of [1, NaN, 3] gives 3. Most such operations are
corrected in the graph. Those that follow a convolution or a matrix product are fused into it, and correcting them
would slow every network. There, unless the graph can make a NaN by itself, the inputs are checked instead.
"""

import math
from typing import NamedTuple

import numpy as np

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import MOVES, PRODUCTS, Model, Node, Port, key
from nnservice.engines.openvino.library import TYPES, ops

_ELEMENTWISE = ("Relu", "Clamp", "Exp", "Elu", "HardSigmoid", "HSigmoid", "Maximum", "Minimum", "Sign")
_EXTREMES = {"ReduceMax": -math.inf, "ReduceMin": math.inf, "MaxPool": -math.inf}  # and what each starts from
_SCATTERS = ("ScatterElementsUpdate", "ScatterNDUpdate")
_SOFTMAXES = ("Softmax", "LogSoftmax")
_PARTIAL = ("Asin", "Acos", "Acosh", "Atanh", "Mod", "FloorMod")  # undefined for some finite numbers
_KEEP_SIGN = ("Convert", "ReduceMean", "ReduceSum", "ReduceMax", "Sqrt", "AvgPool")
_ANY_SIGN, _NOT_NEGATIVE, _POSITIVE = range(3)


class InputCheck(NamedTuple):
    """An input in which a NaN, and perhaps an infinity, would reach an operation that was left as it is."""

    position: int
    infinite: bool
    operation: str


class _Facts(NamedTuple):
    """What is known of a tensor of floats."""

    sources: frozenset[tuple[int, bool]] = frozenset()  # the inputs behind it, and whether their infinities reach it
    varies: bool = False  # with anything but shapes
    after_product: bool = False
    suspect: bool = False  # it can be NaN although the inputs are finite
    sign: int = _ANY_SIGN
    infinite: bool = False  # it can hold an infinity that comes from a constant


def keep_nan(model: Model, inner: bool = False) -> list[InputCheck]:
    """Correct the graph, and say which inputs must be checked. Nothing is known of an `inner` graph's inputs."""
    facts = {
        key(parameter.output(0)): _Facts(frozenset([(position, True)]), True, suspect=inner)
        for position, parameter in enumerate(model.get_parameters())
        if parameter.get_element_type().is_real()
    }
    checks: dict[tuple[int, bool], str] = {}
    faulty = []
    for node in model.get_ordered_ops():
        name = node.get_type_name()
        for body in graph.bodies(node):
            keep_nan(body, inner=True)
        if name == "Parameter" or not node.get_output_size():
            continue
        given = [facts.get(key(port), _Facts(varies=graph.kind(port) == "Parameter")) for port in node.input_values()]
        found = _derive(node, name, given)
        for port in node.outputs():
            floats = port.get_element_type().is_real()
            facts[key(port)] = found if floats else _Facts(varies=found.varies, after_product=found.after_product)
        if found.varies and _drops_nan(node, name):
            if found.suspect or not found.after_product:
                faulty.append(node)
            else:
                checks = dict.fromkeys(found.sources, graph.label(node)) | checks
    for node in faulty:
        _correct(node, node.get_type_name())
    return [
        InputCheck(*source, at) for source, at in sorted(checks.items()) if source[1] or (source[0], True) not in checks
    ]


def _drops_nan(node: Node, name: str) -> bool:
    listed = name in _ELEMENTWISE or name in _EXTREMES or name in _SOFTMAXES
    listed = listed or (name in _SCATTERS and node.get_attributes().get("reduction") in ("max", "min"))
    searches = name == "TopK" and not node.output(0).get_target_inputs()  # ArgMax or ArgMin
    # No integer stands for NaN, so a quantisation may give any.
    quantizes = name == "Clamp" and all(map(graph.makes_integers, graph.readers(node.output(0))))
    return (listed or searches) and not quantizes and bool(node.get_input_element_type(0).is_real())


def _derive(node: Node, name: str, given: list[_Facts]) -> _Facts:
    if name == "ShapeOf":
        return _Facts()
    if name == "Constant":
        return _of_constant(node.output(0))
    sources = frozenset().union(*(each.sources for each in given))
    infinite = any(each.infinite for each in given)
    if name in _SOFTMAXES:  # masks of minus infinity end here
        sources, infinite = frozenset((position, False) for position, _ in sources), False
    varies = name == "ReadValue" or any(each.varies for each in given)
    after_product = name in PRODUCTS or any(each.after_product for each in given)
    suspect = any(each.suspect for each in given) or (varies and _can_be_undefined(node, name, given))
    suspect |= infinite and name in PRODUCTS  # infinity times 0, or infinity minus infinity
    return _Facts(sources, varies, after_product, suspect, _sign(node, name, [each.sign for each in given]), infinite)


def _of_constant(port: Port) -> _Facts:
    values, element = graph.constant(port), TYPES.get(graph.type_name(port))
    sign = _ANY_SIGN if values is None else int((values >= 0).all()) + int((values > 0).all())
    if values is None and element is not None and port.element_type.is_real():
        values = port.get_node().data.view(element.dtype)  # a table of weights, which is not copied
    if values is None or np.isfinite(values).all():
        return _Facts(sign=sign)
    return _Facts(suspect=bool(np.isnan(values).any()), sign=sign, infinite=True)


def _can_be_undefined(node: Node, name: str, given: list[_Facts]) -> bool:
    if name == "Divide":
        return given[1].varies and given[1].sign != _POSITIVE
    if name == "Power":
        exponent = graph.constant(node.input_value(1))
        whole = exponent is not None and bool(((exponent >= 0) & (exponent % 1 == 0)).all())
        return not (whole or given[0].sign == _POSITIVE or min(given[0].sign, given[1].sign) >= _NOT_NEGATIVE)
    needed = {"Sqrt": _NOT_NEGATIVE, "Log": _POSITIVE}.get(name, _ANY_SIGN)
    return name in _PARTIAL or bool(graph.bodies(node)) or (bool(given) and given[0].sign < needed)


def _sign(node: Node, name: str, signs: list[int]) -> int:
    """Enough to see that a normalisation divides by the root of a positive number."""
    if name in _KEEP_SIGN or MOVES.get(name) == (0,):
        return signs[0]
    if name in ("Abs", "Relu", "Exp", "Sigmoid", "SoftPlus", "Softmax", "ReduceL2", "SquaredDifference"):
        return _NOT_NEGATIVE
    if name == "Power":
        exponent = graph.constant(node.input_value(1))
        return max(signs[0], int(exponent is not None and not (exponent % 2).any()))
    if name in ("Multiply", "Divide"):
        return max(min(signs), int(key(node.input_value(0)) == key(node.input_value(1))))
    if name == "Maximum" or (name == "Add" and min(signs)):
        return max(signs)
    if name == "Clamp":
        least = node.get_attributes()["min"]
        return int(least >= 0) + int(least > 0)
    return _ANY_SIGN


def _correct(node: Node, name: str) -> None:
    x, y = node.input_value(0), node.output(0)
    nan = graph.number(math.nan, y)
    if name in _ELEMENTWISE:
        flags = [graph.is_nan(port) for port in node.input_values()[: 2 if name in ("Maximum", "Minimum") else 1]]
        graph.reroute(y, lambda: ops.select(ops.logical_or(*flags) if flags[1:] else flags[0], nan, y))
    elif name in _EXTREMES:
        start = _EXTREMES[name]  # where every element is this, it gives the nearest finite number
        step = math.copysign(1, -start)
        worst = ops.abs(graph.again(node, {0: _grade(x, graph.is_nan(x), start, step)}).output(0))
        spoiled, infinite = ops.equal(worst, np.float32(2)), ops.not_equal(worst, np.float32(1))
        graph.reroute(y, lambda: ops.select(spoiled, nan, ops.select(infinite, graph.number(start, y), y)))
    elif name in _SCATTERS:
        marks = {at: graph.to_float(graph.is_nan(node.input_value(at)).output(0)) for at in (0, 2)}
        reached = ops.greater(graph.again(node, marks, reduction="max"), np.float32(0))
        graph.reroute(y, lambda: ops.select(reached, nan, y))
    elif name in _SOFTMAXES:
        spoils = ops.logical_or(graph.is_nan(x), ops.equal(x, graph.number(math.inf, x)))
        worst = ops.reduce_max(_grade(x, spoils, -math.inf, 1), graph.integers(node.get_attributes()["axis"]), True)
        graph.reroute(y, lambda: ops.select(ops.equal(worst, np.float32(1)), y, nan))
    else:  # as in NumPy, the position of a NaN if there is one
        flags = graph.to_float(graph.is_nan(x).output(0))
        any_nan = ops.greater(ops.reduce_max(flags, graph.integers(node.get_attributes()["axis"]), True), np.float32(0))
        ranked = flags if node.get_attributes()["mode"] == "max" else ops.negative(flags)
        node.input(0).replace_source_output(ops.select(any_nan, ops.convert(ranked, x.element_type), x).output(0))


def _grade(x: Port, spoils: Node, start: float, step: float) -> Port:
    """0 for an element that equals `start`, twice `step` for one that spoils the result, and `step` for any other."""
    ordinary = ops.select(ops.equal(x, graph.number(start, x)), np.float32(0), np.float32(step))
    return ops.select(spoils, np.float32(2 * step), ordinary).output(0)
