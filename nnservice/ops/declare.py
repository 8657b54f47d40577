"""The vocabulary in which an operation is declared, once, for validation, lowering and the documentation.

The functions of a declaration (`check`, those in `derive`, `shape` and the body) ask for what they need by naming
their parameters; `**rest` takes everything else.

    an input's name    A tensor is a `Value`, and an `image` is in NCHW order whatever the model's layout. A `scalar` is
                       a Python number and `numbers` a list. `many` gives a list. What was left out is its default.
    an output's name   Its `Value`, for its type and quantisation; in the body, with its shape too. None if left out.
    g                  The `Graph`, in a lowering.
    runtime            The `Runtime`, in a kernel.
    model              The `Model`, in a check.

`check` runs once, at prepare, and sees types and quantisation only: each input is a `Value` with its declared
dimensions, or None. `shape` sees exact shapes, raises a `Fault` where they do not fit, and returns the output's shape
or a list of every output's; None is a shape that depends on the data. Without it, outputs are shaped like the first
input.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias, TypeVar

from nnservice.model import Activation, Op, OperandType
from nnservice.numerics.elements import Array

T = OperandType
Types: TypeAlias = frozenset[OperandType]
Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

FLOAT = frozenset({T.TENSOR_FLOAT32, T.TENSOR_FLOAT16})
QUANT8 = frozenset({T.TENSOR_QUANT8_ASYMM, T.TENSOR_QUANT8_ASYMM_SIGNED})
INT = frozenset({T.TENSOR_INT32})
BOOL = frozenset({T.TENSOR_BOOL8})
TENSORS = frozenset(kind for kind in T if kind.is_tensor)

TypeRule: TypeAlias = OperandType | Types | Callable[[OperandType], OperandType | Types]
"""The types that an operand may have, perhaps as a function of the operation's type."""
Quantization: TypeAlias = Mapping[OperandType, tuple[float, int]]
"""The scale and zero point that each type must have."""
KEPT: Quantization = {}
"""Those of the operand that gives the operation its type."""
UNIT: Quantization = {T.TENSOR_QUANT8_ASYMM: (1 / 256, 0), T.TENSOR_QUANT8_ASYMM_SIGNED: (1 / 256, -128)}
SIGNED_UNIT: Quantization = {T.TENSOR_QUANT8_ASYMM: (1 / 128, 128), T.TENSOR_QUANT8_ASYMM_SIGNED: (1 / 128, 0)}


def same(kind: OperandType) -> OperandType:
    """The operation's type, which the first operand under this rule decides."""
    return kind


def float_scalar(kind: OperandType) -> OperandType:
    return T.FLOAT16 if kind is T.TENSOR_FLOAT16 else T.FLOAT32


@dataclass(frozen=True)
class Param:
    """One input or output."""

    name: str
    type: TypeRule = same
    rank: tuple[int, int | None] = (0, None)
    optional: bool = False  # may be omitted, in the model or in a request
    default: Any = None
    static: bool = False  # its value decides shapes or the lowering, so a plan is made for each
    least: float | None = None
    choices: Collection[int] | None = None
    image: bool = False
    stored: bool = False  # a lowering gets it as it is held, and not as float32
    quantization: Quantization | None = None
    many: bool = False

    def types(self, kind: OperandType) -> Types:
        allowed = self.type(kind) if callable(self.type) else self.type
        return allowed if isinstance(allowed, frozenset) else frozenset({allowed})


def tensor(name: str, type: TypeRule = same, rank: int | tuple[int, int | None] = (1, None), **rest: Any) -> Param:
    return Param(name, type, (rank, rank) if isinstance(rank, int) else rank, **rest)


def image(name: str, type: TypeRule = same, **rest: Any) -> Param:
    """NHWC, unless the operation's `nchw` is true."""
    return tensor(name, type, 4, image=True, **rest)


def scalar(name: str, type: TypeRule = T.INT32, **rest: Any) -> Param:
    """With a default, it may be omitted."""
    return Param(name, type, static=True, optional="default" in rest, **rest)


def numbers(name: str, rank: int = 1, **rest: Any) -> Param:
    """An int32 tensor that decides shapes."""
    return tensor(name, T.TENSOR_INT32, rank, static=True, **rest)


def many(param: Param) -> Param:
    """One or more."""
    return replace(param, many=True)


def trailing(*params: Param) -> tuple[Param, ...]:
    """Operands that may be left off the end of the list, together."""
    return params


UP_TO_4 = (1, 4)
LAYOUT = scalar("nchw", T.BOOL, default=False)
ACTIVATION = scalar("activation", choices=[Activation.NONE, Activation.RELU, Activation.RELU1, Activation.RELU6])
"""Applied to a lowering's first output for it."""

Params: TypeAlias = Sequence[Param | tuple[Param, ...]]


class Runtime(Protocol):
    """What a kernel may ask of the execution that it is part of."""

    def check(self) -> None:
        """Raise if the execution is cancelled, or a loop around this point has timed out."""

    def call(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]: ...

    def loop(self) -> AbstractContextManager[None]:
        """Inside, the loop timeout runs."""


@dataclass(frozen=True)
class Declaration:
    op: Op
    body: Function
    is_kernel: bool
    types: Types
    inputs: Params
    outputs: Params
    alternative: Params = ()
    """A second form of the inputs, told from the first by count and types."""
    shape: Function | None = None
    check: Function | None = None
    derive: Mapping[str, Function] = field(default_factory=dict)
    """Further arguments, each worked out from those before it."""
    stored: bool = False
    """Every tensor reaches the lowering, and leaves it, as it is held."""
    pointwise: bool = False
    """It works element by element or along its `axis` or `axes`, so it is lowered in its inputs' own layout."""
    folds: bool = False
    """Given constants, the lowering computes its result and emits nothing. Then no engine has to compile anew for each
    value of a setting that is not constant, such as a slice's start in a loop."""

    @functools.cached_property
    def input_forms(self) -> list[tuple[Param, ...]]:
        return _forms(self.inputs) + (_forms(self.alternative) if self.alternative else [])

    @functools.cached_property
    def output_forms(self) -> list[tuple[Param, ...]]:
        return _forms(self.outputs)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        return {param.name: param.default for form in self.input_forms + self.output_forms for param in form}


def _forms(params: Params) -> list[tuple[Param, ...]]:
    forms, form = list[tuple[Param, ...]](), tuple[Param, ...]()
    for entry in params:
        if isinstance(entry, tuple):
            forms.append(form)
        form += entry if isinstance(entry, tuple) else (entry,)
    return [*forms, form]


DECLARATIONS: dict[Op, Declaration] = {}


def _declare(op: Op, is_kernel: bool, **declaration: Any) -> Callable[[F], F]:
    def register(body: F) -> F:
        if op in DECLARATIONS:
            raise ValueError(f"{op} is declared twice")
        DECLARATIONS[op] = Declaration(op, body, is_kernel, **declaration)
        return body

    return register


def operation(op: Op, **declaration: Any) -> Callable[[F], F]:
    """Declare a lowering, with the fields of `Declaration`. It returns a term of the graph for each output.

    Unless `stored`, float16 and quantised inputs come as float32, and float32 results are converted back. It is not
    called if every output is empty.
    """
    return _declare(op, False, **declaration)


def pointwise(op: Op, **declaration: Any) -> Callable[[F], F]:
    return operation(op, pointwise=True, **declaration)


def kernel(op: Op, **declaration: Any) -> Callable[[F], F]:
    """Declare a NumPy kernel. It reads `Value.array` or `Value.real`, and returns arrays for `Value.encode`."""
    return _declare(op, True, **declaration)


@functools.cache
def _wanted(function: Function) -> tuple[str, ...] | None:
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return None if takes_all else tuple(parameter.name for parameter in parameters)


def invoke(function: Function, arguments: Mapping[str, Any]) -> Any:
    wanted = _wanted(function)
    return function(**(arguments if wanted is None else {name: arguments[name] for name in wanted}))
