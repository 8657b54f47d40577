"""What the builder assumes where a graph's author says nothing. These are conveniences: nothing validates by them."""

from collections.abc import Sequence

import numpy as np

from nnservice.errors import InvalidModel
from nnservice.model.enums import Lifetime, Op, OperandType
from nnservice.model.graph import Model
from nnservice.model.subgraph import Operand

_BOOL = Operand(OperandType.TENSOR_BOOL8)
_INT = Operand(OperandType.TENSOR_INT32)
_HITS = Operand(OperandType.TENSOR_QUANT8_ASYMM, scale=1.0)

# An operation's outputs, where they are not one of input 0's type. A number stands for the type of that input.
_OUTPUTS: dict[Op, Sequence[int | Operand]] = {
    **{op: [_BOOL] for op in (Op.EQUAL, Op.NOT_EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.LESS, Op.LESS_EQUAL)},
    **{op: [_INT] for op in (Op.ARGMAX, Op.ARGMIN, Op.LSH_PROJECTION, Op.RANDOM_MULTINOMIAL)},
    **{op: [1] for op in (Op.SELECT, Op.EMBEDDING_LOOKUP, Op.PACK)},
    **{op: [0, 0] for op in (Op.RNN, Op.SVDF, Op.BIDIRECTIONAL_SEQUENCE_RNN, Op.BIDIRECTIONAL_SEQUENCE_LSTM)},
    Op.DEQUANTIZE: [Operand(OperandType.TENSOR_FLOAT32)],
    Op.QUANTIZE: [Operand(OperandType.TENSOR_QUANT8_ASYMM)],
    Op.RANK: [Operand(OperandType.INT32)],
    Op.TOPK_V2: [0, _INT],
    Op.HASHTABLE_LOOKUP: [2, _HITS],
    Op.LSTM: [0, 0, 0, 0],
    Op.QUANTIZED_16BIT_LSTM: [13, 14],
    Op.QUANTIZED_LSTM: [18, 19, 18],
    Op.BOX_WITH_NMS_LIMIT: [0, 1, _INT, _INT],
    Op.DETECTION_POSTPROCESSING: [0, 0, _INT, _INT],
    Op.GENERATE_PROPOSALS: [0, 2, _INT],
    Op.HEATMAP_MAX_KEYPOINT: [0, 1],
}
# The scale and unsigned zero point that the specification fixes for a quantised result.
_FIXED = {
    Op.LOGISTIC: (1 / 256, 0),
    Op.SOFTMAX: (1 / 256, 0),
    Op.TANH: (1 / 128, 128),
    Op.L2_NORMALIZATION: (1 / 128, 128),
}
_MERGE_FLAGS = {Op.BIDIRECTIONAL_SEQUENCE_RNN: 14, Op.BIDIRECTIONAL_SEQUENCE_LSTM: 51}
_BIASED = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.GROUPED_CONV_2D, Op.TRANSPOSE_CONV_2D, Op.FULLY_CONNECTED)
_TENSOR_OF = {
    OperandType.FLOAT32: OperandType.TENSOR_FLOAT32,
    OperandType.FLOAT16: OperandType.TENSOR_FLOAT16,
    OperandType.INT32: OperandType.TENSOR_INT32,
}


def outputs(op: Op, inputs: Sequence[Operand], subgraphs: Sequence[Model]) -> list[Operand]:
    try:
        return _outputs(op, inputs, subgraphs)
    except (IndexError, KeyError, TypeError):
        raise InvalidModel(
            f"cannot tell the outputs of {op} from its {len(inputs)} inputs: check them, or give out="
        ) from None


def _outputs(op: Op, inputs: Sequence[Operand], subgraphs: Sequence[Model]) -> list[Operand]:
    if op in (Op.IF, Op.WHILE):
        body = subgraphs[1].main
        return [_like(body.operands[index], body.operands[index].dims) for index in body.outputs]
    if op is Op.FILL:
        return [Operand(_TENSOR_OF[inputs[1].type])]
    if op is Op.SPLIT:
        return [_like(inputs[0])] * _number(inputs[2])
    found = [_like(inputs[item]) if isinstance(item, int) else item for item in _OUTPUTS.get(op, [0])]
    if op in _MERGE_FLAGS and _number(inputs[_MERGE_FLAGS[op]]):
        return found[:1]
    if op in _FIXED and found[0].type.is_quantized:
        scale, zero_point = _FIXED[op]
        signed = found[0].type is OperandType.TENSOR_QUANT8_ASYMM_SIGNED
        return [Operand(found[0].type, scale=scale, zero_point=zero_point - 128 * signed)]
    if op is Op.GENERATE_PROPOSALS and found[0].type.is_quantized:
        found[1] = _like(inputs[3])
    return found


def omitted(op: Op, position: int, floats: Operand) -> Operand:
    """Even an operand without a value has a type, which must suit its place."""
    kind = floats.type
    if op in (Op.TRANSPOSE, Op.SQUEEZE) or (op is Op.QUANTIZED_LSTM and position in (12, 17)):
        kind = OperandType.TENSOR_INT32
    elif op is Op.QUANTIZED_LSTM:
        kind = OperandType.TENSOR_QUANT8_SYMM if position in (1, 5, 16) else OperandType.TENSOR_QUANT16_SYMM
    return Operand(kind, lifetime=Lifetime.NO_VALUE, scale=float(kind.is_quantized))


def constant_scale(op: Op, position: int, earlier: Sequence[Operand]) -> float:
    """A quantised bias must have the product of the input's and the weights' scales."""
    return float(np.float32(earlier[0].scale * earlier[1].scale)) if op in _BIASED and position == 2 else 0.0


def _like(operand: Operand, dims: tuple[int, ...] = ()) -> Operand:
    return Operand(operand.type, dims, scale=operand.scale, zero_point=operand.zero_point)


def _number(operand: Operand) -> int:
    return int(operand.value)  # type: ignore[arg-type]  # a TypeError is how a non-constant is reported
