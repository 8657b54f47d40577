"""A .tflite file that LiteRT has verified: its signatures, its operations, and a copy that runs one signature."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from nnservice.errors import InvalidArgument, InvalidModel, Unsupported

_DEFAULT = "serving_default"
_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_CALLERS = ("IF", "WHILE", "CALL", "STABLEHLO_")  # the names of operations that run subgraphs start like these
_SUBGRAPHS, _SIGNATURES, _OPERATORS = 8, 18, 10  # where the schema's tables keep these fields
_WORD = struct.Struct("<I")


class Signature(NamedTuple):
    """A named entry point: a subgraph, and names for the indices of its input and output tensors."""

    name: str
    subgraph: int
    inputs: dict[int, list[str]]
    outputs: dict[int, list[str]]


def each(table: Any, field: str) -> Iterator[Any]:
    """The items of a flatbuffer's vector."""
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def signatures(model: Any) -> list[Signature]:
    def names(definition: Any, side: str) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for entry in each(definition, side):
            found.setdefault(entry.TensorIndex(), []).append(text(entry.Name()))
        return found

    return [
        Signature(text(entry.SignatureKey()), entry.SubgraphIndex(), names(entry, "Inputs"), names(entry, "Outputs"))
        for entry in each(model, "SignatureDefs")
    ]


def choose(model: Any, name: str) -> Signature:
    """Without a name: serving_default, or else the first subgraph."""
    known = signatures(model)
    chosen = next((signature for signature in known if signature.name == (name or _DEFAULT)), None)
    if name and not chosen:
        listed = ", ".join(repr(signature.name) for signature in known) or "none"
        raise InvalidArgument(f"the model has no signature {name!r}; it has {listed}")
    chosen = chosen or next((signature for signature in known if not signature.subgraph), Signature("", 0, {}, {}))
    if chosen.subgraph >= model.SubgraphsLength():
        raise InvalidModel(f"signature {chosen.name!r} runs subgraph {chosen.subgraph}, which the model does not have")
    return chosen


def operator_names(model: Any) -> list[str]:
    """By the index that an operation gives as its code."""
    return [
        text(code.CustomCode()) or _OPERATOR_NAMES.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "unknown")
        for code in each(model, "OperatorCodes")
    ]


def operations(model: Any, subgraph: int) -> list[str]:
    names = operator_names(model)
    return [names[operator.OpcodeIndex()] for operator in each(model.Subgraphs(subgraph), "Operators")]


def running(content: bytes, chosen: Signature) -> bytes:
    """The file with the signature's subgraph first, the other signatures' subgraphs emptied, and no signatures.

    OpenVINO reads only the first subgraph, LiteRT resets only its variables, and XNNPACK packs the weights of all.
    Only offsets and lengths change, so weights that follow the flatbuffer stay where it says that they are.
    """
    model = schema.Model.GetRootAs(content)
    entries = {signature.subgraph for signature in signatures(model)}
    if not entries:
        return content
    called, patched = _called(model), bytearray(content)
    _clear(patched, model, _SIGNATURES)
    for number in entries.intersection(range(model.SubgraphsLength())) - called - {chosen.subgraph}:
        _clear(patched, model.Subgraphs(number), _OPERATORS)
    if chosen.subgraph:
        if called & {0, chosen.subgraph}:
            raise Unsupported(f"signature {chosen.name!r} cannot be run: an operation calls its subgraph or the first")
        start = model._tab.Vector(model._tab.Offset(_SUBGRAPHS))
        for position, number in (0, chosen.subgraph), (chosen.subgraph, 0):
            at = start + position * _WORD.size
            _WORD.pack_into(patched, at, model.Subgraphs(number)._tab.Pos - at)
    return bytes(patched)


def _clear(content: bytearray, table: Any, field: int) -> None:
    if offset := table._tab.Offset(field):
        _WORD.pack_into(content, table._tab.Vector(offset) - _WORD.size, 0)


def _called(model: Any) -> set[int]:
    """The subgraphs that operations run."""
    callers = {code for code, name in enumerate(operator_names(model)) if name.startswith(_CALLERS)}
    called: set[int] = set()
    for graph in each(model, "Subgraphs") if callers else ():
        for operator in each(graph, "Operators"):
            if operator.OpcodeIndex() in callers:
                unpacked = schema.OperatorT.InitFromObj(operator)
                for options in filter(None, (unpacked.builtinOptions, unpacked.builtinOptions2)):
                    for key, value in vars(options).items():
                        if "subgraph" in key.lower() and value is not None:
                            called.update([value] if isinstance(value, int) else map(int, value))
    return called
