"""IF and WHILE. They run in Python, where a loop can be timed and cancelled and its shapes can change."""

from collections.abc import Sequence

from nnservice.model import Model, Op, Operand, OperandType, Subgraph
from nnservice.numerics.elements import Array
from nnservice.ops.declare import Runtime, T, kernel, many, scalar, tensor
from nnservice.ops.value import Value, require, require_shape

ANY = frozenset(T) - {T.SUBGRAPH}
INPUTS = many(tensor("inputs", ANY, rank=(0, None)))
OUTPUTS = many(tensor("outputs", ANY, rank=(0, None)))


def _referred(model: Model, reference: Value) -> Subgraph:
    return model.subgraphs[int(reference.array)]


def _agree(reference: Value, graph: Subgraph, side: str, outer: Sequence[Value]) -> None:
    """The subgraph's inputs or outputs must be declared like the operation's."""
    inner = [graph.operands[number] for number in (graph.inputs if side == "input" else graph.outputs)]
    require(len(inner) == len(outer), reference, f"has {len(inner)} {side}s, but must have {len(outer)}")
    for position, (operand, value) in enumerate(zip(inner, outer, strict=True)):
        _compatible(value, operand, f"{side} {position} of subgraph {int(reference.array)}")


def _compatible(value: Value, operand: Operand, what: str) -> None:
    other = Value.of(operand, -1, operand.dims)
    require(value.type is other.type, value, f"has type {value.type}, but {what} has {other.type}")
    extents = zip(value.shape, other.shape, strict=False)
    alike = value.rank == other.rank and all(a == b or not (a and b) for a, b in extents)
    found = f"has dimensions {list(value.shape)}, but {what} has {list(other.shape)}"
    require(alike or not (value.rank and other.rank), value, found)
    ours, theirs = _quantization(value), _quantization(other)
    require(ours == theirs, value, f"has {ours}, but {what} has {theirs}")


def _quantization(value: Value) -> str:
    if value.channel_scales is not None:
        return f"scales {value.channel_scales.tolist()} along axis {value.channel_dim}"
    return f"scale {value.scale:.9g} and zero point {value.zero_point}"


def check_if(
    model: Model, condition: Value, then: Value, otherwise: Value, inputs: list[Value] | None, outputs: list[Value]
) -> None:
    require_shape(condition, [1])
    for branch in then, otherwise:
        _agree(branch, _referred(model, branch), "input", inputs or [])
        _agree(branch, _referred(model, branch), "output", outputs)


_BRANCHES = [tensor("condition", T.TENSOR_BOOL8), scalar("then", T.SUBGRAPH), scalar("otherwise", T.SUBGRAPH)]


@kernel(
    Op.IF,
    types=ANY,
    inputs=[*_BRANCHES, INPUTS],
    alternative=_BRANCHES,
    outputs=[OUTPUTS],
    check=check_if,
    shape=lambda: None,
)
def if_(runtime: Runtime, condition: Value, then: int, otherwise: int, inputs: list[Value] | None) -> list[Array]:
    return runtime.call(then if condition.array[0] else otherwise, [value.array for value in inputs or []])


def check_while(model: Model, condition: Value, body: Value, inputs: list[Value], outputs: list[Value]) -> None:
    test, step = _referred(model, condition), _referred(model, body)
    _agree(condition, test, "input", inputs)
    _agree(body, step, "input", inputs)
    results = [test.operands[number] for number in test.outputs]
    is_flag = [(result.type, result.dims) for result in results] == [(OperandType.TENSOR_BOOL8, (1,))]
    require(is_flag, condition, f"gives {', '.join(map(str, results))}, but must give one TENSOR_BOOL8[1]")
    carried = len(step.outputs)
    bounds = f"from the loop's {len(outputs)} outputs to its {len(inputs)} inputs"
    require(len(outputs) <= carried <= len(inputs), body, f"has {carried} outputs, but must have {bounds}")
    _agree(body, step, "output", inputs[:carried])
    for position, value in enumerate(outputs):
        for side, numbers in ("output", step.outputs), ("input", step.inputs):
            _compatible(value, step.operands[numbers[position]], f"{side} {position} of subgraph {int(body.array)}")


@kernel(
    Op.WHILE,
    types=ANY,
    inputs=[scalar("condition", T.SUBGRAPH), scalar("body", T.SUBGRAPH), INPUTS],
    outputs=[OUTPUTS],
    check=check_while,
    shape=lambda: None,
)
def while_(runtime: Runtime, condition: int, body: int, inputs: list[Value], outputs: list[Value]) -> list[Array]:
    state = [value.array for value in inputs]
    with runtime.loop():
        while runtime.call(condition, state)[0][0]:
            carried = runtime.call(body, state)
            state[: len(carried)] = carried
    return state[: len(outputs)]
