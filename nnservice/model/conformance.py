"""When Android says that a case has passed, and the further cases that its driver tests derive from one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnservice.model.cases import Case
from nnservice.model.enums import Lifetime, Op, OperandType
from nnservice.model.subgraph import Operand
from nnservice.numerics.compare import Tolerance, compare
from nnservice.numerics.elements import Array, ElementType

_UNSIGNED = OperandType.TENSOR_QUANT8_ASYMM
_STATIC_OUTPUTS = {Op.RANK, Op.IF, Op.WHILE}
_UNSIGNED_ONLY = {Op.HASHTABLE_LOOKUP, Op.LSH_PROJECTION, Op.PAD_V2, Op.CAST, Op.QUANTIZED_16BIT_LSTM}


def fault(case: Case, outputs: Sequence[Array]) -> str:
    """Why these outputs fail the case, or "" if they pass."""
    if len(outputs) != len(case.expected):
        return f"there are {len(outputs)} outputs, expected {len(case.expected)}"
    types = {operand.type for graph in case.model.subgraphs for operand in graph.operands}
    relaxed = case.model.relaxed or OperandType.TENSOR_FLOAT16 in types
    for position, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        if actual.shape != expected.shape:
            return f"output {position}: the shape is {list(actual.shape)}, expected {list(expected.shape)}"
        if case.multinomial_tolerance > 0:
            return _sampling_fault(case, actual)
        if position not in case.ignored:
            tolerance = Tolerance.android(ElementType.of(expected.dtype), relaxed, 3 if "mobilenet" in case.name else 1)
            if not (comparison := compare(actual, expected, tolerance)):
                return f"output {position}: {comparison.summary}"
    return ""


def _sampling_fault(case: Case, samples: Array) -> str:
    main = case.model.main
    source = next((op.inputs[0] for op in main.operations if op.type is Op.RANDOM_MULTINOMIAL), None)
    if source is None:
        return "the case has a multinomial tolerance, but no RANDOM_MULTINOMIAL"
    # Logits that are computed come from an ADD of zero to the first input.
    logits = main.operands[source].value if main.operands[source].lifetime.is_constant else case.inputs[0]
    if logits is None or logits.ndim != 2 or samples.ndim != 2 or len(logits) != len(samples):
        return "the case's first input is not the logits that were sampled"
    for batch, (row, drawn) in enumerate(zip(logits.astype(np.float64), samples, strict=True)):
        if drawn.size == 0 or drawn.min() < 0 or drawn.max() >= row.size:
            return f"output 0, batch {batch}: a sample is not one of the {row.size} classes"
        weights = np.exp(row - row.max())
        shares, probabilities = np.bincount(drawn, minlength=row.size) / drawn.size, weights / weights.sum()
        worst = int(np.abs(shares - probabilities).argmax())
        if not abs(shares[worst] - probabilities[worst]) <= case.multinomial_tolerance:
            return (
                f"output 0, batch {batch}: class {worst} has {shares[worst]:.4f} of the samples, "
                f"expected {probabilities[worst]:.4f} within {case.multinomial_tolerance:g}"
            )
    return ""


def never_ends(case: Case) -> bool:
    """The case is valid, and must fail by its loop timeout."""
    return case.expect_failure and [op.type for op in case.model.main.operations[:1]] == [Op.WHILE]


def dynamic_outputs(case: Case) -> Case | None:
    """The case with every extent of its outputs unknown; None where Android does not derive that."""
    if case.expect_failure or any(op.type in _STATIC_OUTPUTS for op in case.model.main.operations):
        return None
    return _with_operands(
        case, lambda o: replace(o, dims=(0,) * len(o.dims)) if o.lifetime is Lifetime.SUBGRAPH_OUTPUT else o
    )


def insufficient_buffer(case: Case) -> Case | None:
    """The case to run with its first output's buffer one byte short."""
    return dynamic_outputs(case) if case.expected and case.expected[0].nbytes > 1 else None


def signed_coupling(case: Case) -> Case | None:
    """The case with each unsigned 8-bit quantised operand made signed."""
    main = case.model.main
    if case.expect_failure or len(case.model.subgraphs) > 1 or len(main.operations) != 1:
        return None
    (operation,) = main.operations
    touched = set(operation.inputs + operation.outputs)
    coupled = any(operand.type is _UNSIGNED for index, operand in enumerate(main.operands) if index in touched)
    if operation.type in _UNSIGNED_ONLY or not coupled:
        return None
    return replace(
        _with_operands(case, _signed_operand),
        inputs=tuple(None if array is None else _signed(array) for array in case.inputs),
        expected=tuple(map(_signed, case.expected)),
    )


def _signed(array: Array) -> Array:
    return (array ^ np.uint8(128)).view(np.int8) if array.dtype == np.uint8 else array


def _signed_operand(operand: Operand) -> Operand:
    if operand.type is not _UNSIGNED:
        return operand
    data = None if operand.data is None else _signed(np.frombuffer(operand.data, np.uint8)).tobytes()
    return replace(operand, type=OperandType.TENSOR_QUANT8_ASYMM_SIGNED, zero_point=operand.zero_point - 128, data=data)


def _with_operands(case: Case, change: Callable[[Operand], Operand]) -> Case:
    main, *referenced = case.model.subgraphs
    main = replace(main, operands=tuple(map(change, main.operands)))
    return replace(case, model=replace(case.model, subgraphs=(main, *referenced)))
