"""Matching one operation of a model to its declaration: how many operands, of what types, ranks and quantisation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnservice.model import Lifetime, Operand, Operation
from nnservice.ops.declare import KEPT, Declaration, Param, same


class Slot(NamedTuple):
    """One operand in its role."""

    side: str
    position: int
    param: Param
    operand: Operand
    number: int

    def __str__(self) -> str:
        return f"{self.side} {self.position} '{self.param.name}' (operand {self.number})"


class Mismatch(Exception):
    """The operation does not fit its declaration, at one slot or as a whole."""

    def __init__(self, slot: Slot | None, message: str) -> None:
        super().__init__(message)
        self.slot = slot


def either(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} or {last}" if most else last


def match(declaration: Declaration, operation: Operation, operands: Sequence[Operand]) -> tuple[list[Slot], list[Slot]]:
    """The operation's inputs and outputs, in the form that fits."""
    outputs = _assign("output", declaration.output_forms, operation.outputs, operands)[0]
    mismatches = []
    for inputs in _assign("input", declaration.input_forms, operation.inputs, operands):
        try:
            _check(declaration, inputs + outputs)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
        else:
            return inputs, outputs
    # The form that was meant is the one that fits for longest.
    raise max(mismatches, key=lambda mismatch: mismatch.slot[:2] if mismatch.slot else ())


def _assign(
    side: str, forms: Sequence[tuple[Param, ...]], numbers: Sequence[int], operands: Sequence[Operand]
) -> list[list[Slot]]:
    fitting, counts = [], set()
    for form in forms:
        spare = len(numbers) - len(form)
        params = [param for param in form for _ in range(1 + param.many * max(spare, 0))]
        counts.add((len(form), "at least " * any(param.many for param in form)))
        if len(params) == len(numbers):
            pairs = enumerate(zip(params, numbers, strict=True))
            fitting.append([Slot(side, n, param, operands[number], number) for n, (param, number) in pairs])
    if not fitting:
        wanted = either(f"{bound}{count}" for count, bound in sorted(counts))
        raise Mismatch(None, f"has {len(numbers)} {side}{'s' * (len(numbers) != 1)}, but takes {wanted}")
    return fitting


def _check(declaration: Declaration, slots: Sequence[Slot]) -> None:
    first = next((slot for slot in slots if slot.param.type is same), slots[0])
    kind = first.operand.type
    if first.param.type is same and kind not in declaration.types:
        raise Mismatch(first, f"has type {kind}, but must have {either(sorted(declaration.types))}")
    for slot in slots:
        operand, param = slot.operand, slot.param
        if operand.type not in (allowed := param.types(kind)):
            why = f", since '{first.param.name}' has {kind}" if callable(param.type) else ""
            raise Mismatch(slot, f"has type {operand.type}, but must have {either(sorted(allowed))}{why}")
        if operand.lifetime is Lifetime.NO_VALUE:
            check_omitted(slot)
            continue
        # An optional input may be left out of every request, and then its dimensions mean nothing.
        if operand.dims and not (param.optional and operand.lifetime is Lifetime.SUBGRAPH_INPUT):
            check_rank(slot, len(operand.dims))
        if param.quantization is not None and operand.type.is_quantized:
            _check_quantization(slot, first)


def check_omitted(slot: Slot) -> None:
    if not slot.param.optional:
        raise Mismatch(slot, "is omitted, but must have a value")


def check_rank(slot: Slot, rank: int) -> None:
    least, most = slot.param.rank
    if rank < least or (most is not None and rank > most):
        wanted = least if least == most else f"at least {least}" if most is None else f"{least} to {most}"
        raise Mismatch(slot, f"has rank {rank}, but must have rank {wanted}")


def _check_quantization(slot: Slot, first: Slot) -> None:
    operand, rule = slot.operand, slot.param.quantization or {}
    kept = slot.param.quantization is KEPT
    found = operand.scale, operand.zero_point
    wanted = (first.operand.scale, first.operand.zero_point) if kept else rule.get(operand.type, found)
    if found != wanted:
        why = f", as '{first.param.name}' has" if kept else ""
        has = f"has scale {found[0]:.9g} and zero point {found[1]}"
        raise Mismatch(slot, f"{has}, but must have {wanted[0]:.9g} and {wanted[1]}{why}")
