"""A random ONNX graph under construction. Each node is evaluated in NumPy as it is added."""

import functools
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.differential.operators import EXACT, OPERATORS, SUMMED, Invalid, require

_OPSETS = (8, 9, 10, 11, 12, 13, 13, 14, 15, 16, 17, 17, 17, 18, 19, 20, 21, 21, 22, 23)
_MAX_ELEMENTS = 20_000
_NEAR_TIE = 0.02  # of a quantisation step
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_RESULT_TYPES = dict.fromkeys(_COMPARISONS, (bool,)) | dict.fromkeys(("ArgMax", "ArgMin", "Shape"), (np.int64,))
_RESULT_TYPES |= {"MatMulInteger": (np.int32,), "DynamicQuantizeLinear": (np.uint8, np.float32, np.uint8)}


@dataclass(eq=False)
class Value:
    name: str
    array: np.ndarray

    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)
    dtype = property(lambda self: self.array.dtype)


@dataclass
class Step:
    node: onnx.NodeProto
    operands: list[Value]
    options: dict
    results: list[Value]


class Graph:
    def __init__(self, chance: random.Random):
        self.chance, self.numbers = chance, np.random.default_rng(chance.getrandbits(32))
        self.opset = chance.choice(_OPSETS)
        self.oddness = chance.choice((0, 0.05, 0.1, 0.2, 0.4))
        self.dtype = np.dtype(self.vary(np.float32, np.float32, np.float64, np.float16))
        self.style = self.pick("fixed", "fixed", "fixed", "batch", "named", "unranked")  # how shapes are declared
        self.values, self.inputs, self.constants, self.steps, self.outputs = {}, [], [], [], []

    def pick(self, *choices):
        return self.chance.choice(choices)

    def vary(self, usual, *others):
        """What a rewrite expects, or now and then a near miss."""
        return self.pick(*others) if self.chance.random() < self.oddness else usual

    def shape(self, rank=None):
        return tuple(self.pick(1, 2, 3, 3, 4, 4) for _ in range(self.pick(1, 2, 2, 3, 3, 4) if rank is None else rank))

    def axis(self, x):
        axis = self.chance.randrange(x.rank)
        return axis - x.rank if self.opset >= 11 and self.pick(False, True) else axis

    def random(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "f":
            return np.asarray(self.numbers.standard_normal(shape), dtype)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize == 1 else (-9 * (dtype.kind == "i"), 9)
        return np.asarray(self.numbers.integers(low, high + 1, shape), dtype)

    def input(self, array):
        self.inputs.append(self._value(np.asarray(array)))
        return self.inputs[-1]

    def tensor(self, shape, dtype=None):
        return self.input(self.random(shape, dtype))

    def fixed(self, array, dtype=None):
        self.constants.append(self._value(np.asarray(array, dtype)))
        return self.constants[-1]

    def constant(self, array, dtype=None):
        """Usually a constant, but as a near miss an input."""
        return self.vary(self.fixed, self.fixed, self.input)(np.asarray(array, dtype))

    def weights(self, shape, dtype=None):
        return self.constant(self.random(shape, dtype))

    def scalar(self, like, usual, *others):
        """A constant of one element; as near misses another number, another rank, or several numbers."""
        number = self.vary(usual, *others) if others else usual
        shape = self.vary((), (1,), (1,), (1,) * like.rank, (1,) * (like.rank + 1), like.shape[-1:])
        array = np.full(shape, number)
        array.flat[1:] += self.pick(0, 1)
        return self.constant(array.astype(like.dtype))

    def broadcastable(self, x, usual):
        """The usual shape, or another that broadcasts with x."""
        some = tuple(self.pick(n, 1) if n > 1 else self.pick(1, 1, 3) for n in x.shape)
        return self.vary(usual, (), (1,), x.shape, some, some[1:], some[-2:], (self.pick(1, 2), *some), (1, *usual))

    def either(self, kind, a, b, **options):
        """A commutative operator, with its operands in either order."""
        return self.op(kind, *self.pick((a, b), (a, b), (b, a)), **options)

    def ordered(self, kind, a, b, **options):
        """An operator whose operands are swapped as a near miss."""
        return self.op(kind, *self.vary((a, b), (a, b), (b, a)), **options)

    def op(self, kind, *operands, **options):
        """Options become attributes or constant inputs, whichever the opset has."""
        inputs, attributes, allowed = _signature(kind, self.opset)
        names, given = [operand.name for operand in operands], {}
        shared = {}
        for operand, (_, variable) in zip(operands, inputs + inputs[-1:] * len(operands), strict=False):
            require(_onnx_type(operand.dtype) in allowed.get(variable, variable))
            require(shared.setdefault(variable, operand.dtype) == operand.dtype)
        require(len(operands) <= len(inputs) or len(inputs) == 1)
        options = {key: value for key, value in options.items() if value is not None}
        for key, value in options.items():
            if key in attributes:
                given[key] = float(value) if key in ("min", "max") else value
                continue
            at = [name.lower() for name, _ in inputs].index(key)
            dtype = operands[0].dtype if inputs[at][1] == inputs[0][1] else np.int64
            names += [""] * (at + 1 - len(names))
            names[at] = (self.fixed if dtype == np.int64 else self.constant)(value, dtype).name
            if key in ("min", "max", "constant_value"):
                options[key] = self.values[names[at]].array.item()
        if kind.endswith("Softmax"):
            options = {"axis": 1 if self.opset < 13 else -1, "flatten": self.opset < 13, **options}
        step = Step(None, list(operands), options, [])
        arrays = evaluate(kind, step, [operand.array for operand in operands])
        require(all(0 < array.size <= _MAX_ELEMENTS for array in arrays))
        step.results = [self._value(array) for array in arrays]
        step.node = helper.make_node(kind, names, [result.name for result in step.results], **given)
        self.steps.append(step)
        return step.results if len(arrays) > 1 or kind == "Split" else step.results[0]

    def _value(self, array):
        value = Value(f"v{len(self.values)}", array)
        self.values[value.name] = value
        return value

    def jittered(self):
        """The outputs again, with every float step off by a few last places, as any engine's may be."""
        arrays = {name: value.array for name, value in self.values.items()}
        for step in self.steps:
            results = evaluate(step.node.op_type, step, [arrays[each.name] for each in step.operands], self.numbers)
            arrays.update(zip(step.node.output, results, strict=True))
        return [arrays[output.name] for output in self.outputs]

    def model(self):
        """Constants are stored in either way, and now and then the whole graph is the branch of an If."""
        nodes, tensors = [], [numpy_helper.from_array(each.array, each.name) for each in self.constants]
        if self.opset >= 9 and self.vary(False, True):
            nodes, tensors = [helper.make_node("Constant", [], [each.name], value=each) for each in tensors], []
        nodes += [step.node for step in self.steps]
        if self.opset >= 11 and self.chance.random() < 0.04:
            nodes = self._in_branch(nodes)
        inputs = [_declare(value, self.style) for value in self.inputs]
        outputs = [_declare(value, "unranked") for value in self.outputs]
        return self._wrap(helper.make_graph(nodes, "random", inputs, outputs, tensors))

    def alone(self, step):
        """A model of one step, and its inputs."""
        read = [self.values[name] for name in dict.fromkeys(step.node.input) if name]
        inputs = [value for value in read if value not in self.constants]
        tensors = [numpy_helper.from_array(value.array, value.name) for value in read if value in self.constants]
        declared = [_declare(value, "fixed") for value in inputs], [_declare(each, "fixed") for each in step.results]
        return self._wrap(helper.make_graph([step.node], "alone", *declared, tensors)), inputs

    def _in_branch(self, nodes):
        inner = [Value(f"{value.name}_inner", value.array) for value in self.outputs]
        renamed = {outer.name: each.name for outer, each in zip(self.outputs, inner, strict=True)}
        branch = helper.make_graph(nodes, "branch", [], [_declare(value, "unranked") for value in inner])
        for node in branch.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        condition = self.input(np.array(True)).name
        return [helper.make_node("If", [condition], list(renamed), then_branch=branch, else_branch=branch)]

    def _wrap(self, graph):
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def evaluate(kind, step, arrays, noise=None):
    """Compute without rounding, then round once to the results' types."""
    types, options = _result_types(kind, step), step.options
    wide = [array.astype({"f": float, "b": bool}.get(array.dtype.kind, object)) for array in arrays]
    if kind == "QuantizeLinear":
        options = {**options, "limits": np.iinfo(types[0])}
    if noise and "Quantize" in kind:  # it divides before it rounds
        wide[0] = wide[0] * (1 + _error(noise, wide[0].shape, arrays[0].dtype))
    if noise and kind == "QuantizeLinear":  # integer kernels round a bias to their own grid, which may tip a near tie
        wide[0] = wide[0] + wide[1].min() * noise.uniform(-_NEAR_TIE, _NEAR_TIE, wide[0].shape)
    results = OPERATORS[kind](*wide, **options)
    results = results if isinstance(results, tuple) else (results,)
    rounded = []
    for result, dtype in zip(results, types + types[-1:] * len(results), strict=False):
        dtype = np.dtype(dtype)
        result = np.asarray(result, {"f": float, "b": bool}.get(dtype.kind, object))
        if dtype.kind in "iu" and result.size:
            require(np.iinfo(dtype).min <= result.min() and result.max() <= np.iinfo(dtype).max)
        elif dtype.kind == "f" and noise and (kind not in EXACT or (kind == "Cast" and dtype != arrays[0].dtype)):
            sizes = [np.abs(each[np.isfinite(each)]).max(initial=0) for each in (result, wide[0].astype(float))]
            size = max(*sizes, kind in ("Log", "Erf", "Sigmoid", "Softplus", "Elu")) if kind in SUMMED else abs(result)
            result = np.where(np.isfinite(result), result + size * _error(noise, result.shape, dtype), result)
        rounded.append(np.asarray(result, dtype, order="C"))
    return rounded


def _error(noise, shape, dtype):
    """Attributes are float32, so a float64 graph may be as coarse as that."""
    return noise.uniform(-2, 2, shape) * max(float(np.finfo(dtype).eps), float(np.finfo(np.float32).eps))


def _result_types(kind, step):
    types = [operand.dtype for operand in step.operands]
    match kind:
        case "Cast":
            return (helper.tensor_dtype_to_np_dtype(step.options["to"]),)
        case "Where" | "DequantizeLinear":
            return (types[1],)
        case "QuantizeLinear":
            return (types[2] if len(types) > 2 else np.uint8,)
        case "TopK":
            return (types[0], np.int64)
    return _RESULT_TYPES.get(kind, (types[0],))


@functools.cache
def _schema(kind, opset):
    if not onnx.defs.has(kind, opset):
        return None
    schema = onnx.defs.get_schema(kind, opset)
    allowed = {each.type_param_str: set(each.allowed_type_strs) for each in schema.type_constraints}
    return [(each.name, each.type_str) for each in schema.inputs], set(schema.attributes), allowed


def _signature(kind, opset):
    if not (found := _schema(kind, opset)):
        raise Invalid
    return found


@functools.cache
def _onnx_type(dtype):
    return f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def _declare(value, style):
    named = {"fixed": 0, "batch": 1}.get(style, value.rank)
    shape = [f"n{extent}" if axis < named else extent for axis, extent in enumerate(value.shape)]
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(value.name, element, None if style == "unranked" else shape)
