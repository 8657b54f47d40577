"""Write the table in docs/operations.md from the operations' declarations."""

from collections.abc import Iterable
from pathlib import Path

from nnservice.model import OperandType
from nnservice.ops import DECLARATIONS
from nnservice.ops.declare import KEPT, Declaration, Param, Params, same

PAGE = Path(__file__).resolve().parent.parent / "docs/operations.md"
MARK = "<!-- Everything below is written by tools/document_operations.py. -->\n"

T = OperandType
TYPE_NAMES = {
    T.TENSOR_FLOAT32: "f32",
    T.TENSOR_FLOAT16: "f16",
    T.TENSOR_INT32: "i32",
    T.TENSOR_BOOL8: "bool8",
    T.TENSOR_QUANT8_ASYMM: "qu8",
    T.TENSOR_QUANT8_ASYMM_SIGNED: "qs8",
    T.TENSOR_QUANT8_SYMM: "sym8",
    T.TENSOR_QUANT8_SYMM_PER_CHANNEL: "chan8",
    T.TENSOR_QUANT16_ASYMM: "qu16",
    T.TENSOR_QUANT16_SYMM: "sym16",
    T.INT32: "int",
    T.UINT32: "uint",
    T.FLOAT32: "float",
    T.FLOAT16: "half",
    T.BOOL: "bool",
    T.SUBGRAPH: "subgraph",
}


def types(kinds: Iterable[OperandType]) -> str:
    names = [name for kind, name in TYPE_NAMES.items() if kind in set(kinds)]
    return "any" if len(names) == len(TYPE_NAMES) - 1 else "/".join(names)


def operand(param: Param, declaration: Declaration) -> str:
    allowed = {kind for own in declaration.types for kind in param.types(own)}
    least, most = param.rank
    rank = (
        ""
        if most is None and least <= 1
        else f"{least}+"
        if most is None
        else f"{least}"
        if least == most
        else f"{least}-{most}"
    )
    facts = [
        "" if param.type is same or allowed == {T.INT32} else types(allowed),
        f"{rank}-D" if rank and most != 0 else "",
        "same scale" if param.quantization is KEPT and any(kind.is_quantized for kind in allowed) else "",
        "fixed scale" if param.quantization else "",
    ]
    name = param.name + "…" * param.many + "?" * (param.optional and param.default is None)
    default = "" if param.default is None else f"={str(param.default).lower()}"
    return f"`{name}{default}`" + (f" ({', '.join(filter(None, facts))})" if any(facts) else "")


def operands(params: Params, declaration: Declaration) -> str:
    groups = [entry if isinstance(entry, tuple) else (entry,) for entry in params]
    listed = [", ".join(operand(param, declaration) for param in group) for group in groups]
    return ", ".join(f"[{text}]" if isinstance(e, tuple) else text for e, text in zip(params, listed, strict=True))


def row(declaration: Declaration) -> str:
    forms = [operands(form, declaration) for form in (declaration.inputs, declaration.alternative) if form]
    outputs, runs = operands(declaration.outputs, declaration), "NumPy" if declaration.is_kernel else "engine"
    return f"| `{declaration.op}` | {types(declaration.types)} | {'<br>or '.join(forms)} | {outputs} | {runs} |\n"


def page() -> str:
    prose = PAGE.read_text().partition(MARK)[0]
    header = "\n| Operation | Types | Inputs | Outputs | Runs in |\n| --- | --- | --- | --- | --- |\n"
    return prose + MARK + header + "".join(row(DECLARATIONS[op]) for op in sorted(DECLARATIONS, key=str))


if __name__ == "__main__":
    PAGE.write_text(page())
