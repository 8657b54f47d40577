"""Case files: one JSON object a line, each a model with its inputs and expected outputs."""

import base64
from collections.abc import Mapping
from typing import Any

from nnservice.model.enums import Lifetime, Op, OperandType
from nnservice.model.graph import Model, Operand, Operation, Subgraph


def model_of(case: Mapping[str, Any]) -> Model:
    return Model(tuple(map(_subgraph, case["subgraphs"])), bool(case.get("relaxed")))


def _subgraph(graph: Mapping[str, Any]) -> Subgraph:
    return Subgraph(
        tuple(map(_operand, graph["operands"])),
        tuple(Operation(Op[op["type"]], tuple(op["inputs"]), tuple(op["outputs"])) for op in graph["operations"]),
        tuple(graph["input_indexes"]),
        tuple(graph["output_indexes"]),
    )


def _operand(operand: Mapping[str, Any]) -> Operand:
    lifetime, scales = Lifetime[operand["lifetime"]], operand.get("channel_scales")
    refers = lifetime is Lifetime.SUBGRAPH
    return Operand(
        OperandType[operand["type"]],
        tuple(operand["dims"]),
        lifetime,
        operand["scale"],
        operand["zero_point"],
        None if scales is None else tuple(scales),
        operand.get("channel_dim") or 0,
        base64.b64decode(operand["data"]) if lifetime.is_constant else None,
        subgraph=int.from_bytes(base64.b64decode(operand["data"]), "little") + 1 if refers else 0,
    )
