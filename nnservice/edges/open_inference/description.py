"""From a ModelInferRequest to its Description."""

from typing import Any

from nnservice.daemon.request import Description, Place, Tensor
from nnservice.edges.open_inference.protocol import element_of, parameter
from nnservice.errors import InvalidArgument

REGION, _SIZE, _OFFSET = "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"
_LONGEST_SEQUENCE_ID = 128  # as in Triton


def describe(request: Any, lengths: list[int]) -> Description:
    """`lengths` are those of the inputs that are not in shared memory. Unknown parameters are ignored."""
    inline = sum(REGION not in tensor.parameters for tensor in request.inputs)
    if inline != len(lengths):
        raise InvalidArgument(
            f"the request has {len(lengths)} raw_input_contents, but {inline} inputs outside shared memory"
        )
    unused = iter(lengths)
    return Description(
        request.model_name,
        [_input(tensor, 0 if REGION in tensor.parameters else next(unused)) for tensor in request.inputs],
        [_output(tensor) for tensor in request.outputs],
        request.model_version,
        nice=0,
        level=parameter(request, "priority", 0, "the request"),
        timeout=parameter(request, "timeout", 0, "the request") / 1e6,
        served=True,
    )


def take_sequence(request: Any) -> tuple[int | str, bool, bool] | None:
    """Remove the parameters of a sequence. Returns its id, and whether this starts it and ends it."""
    parameters, where = request.parameters, "the request"
    if "sequence_id" not in parameters:
        return None
    is_text = parameters["sequence_id"].HasField("string_param")
    id_ = parameter(request, "sequence_id", "", where) if is_text else parameter(request, "sequence_id", 0, where)
    if len(str(id_).encode()) > _LONGEST_SEQUENCE_ID:
        raise InvalidArgument(f"a sequence_id may have {_LONGEST_SEQUENCE_ID} bytes")
    start, end = (parameter(request, key, False, where) for key in ("sequence_start", "sequence_end"))
    for key in "sequence_id", "sequence_start", "sequence_end":
        parameters.pop(key, None)
    return (id_, start, end) if id_ else None


def _input(given: Any, length: int) -> Tensor:
    if given.contents.ListFields():
        raise InvalidArgument(f"input {given.name!r} has typed contents beside raw contents or shared memory")
    return _placed(Tensor(given.name, element_of(given), tuple(given.shape), length), given, "input")


def _output(given: Any) -> Tensor:
    classes = parameter(given, "classification", 0, f"output {given.name!r}")
    return _placed(Tensor(given.name, classes=classes), given, "output")


def _placed(tensor: Tensor, given: Any, role: str) -> Tensor:
    where = f"{role} {tensor.name!r}"
    if not any(key in given.parameters for key in (REGION, _SIZE, _OFFSET)):
        return tensor
    if REGION not in given.parameters or _SIZE not in given.parameters:
        raise InvalidArgument(f"{where} needs both {REGION} and {_SIZE} to lie in shared memory")
    place = Place(parameter(given, REGION, "", where), parameter(given, _OFFSET, 0, where))
    return tensor._replace(length=parameter(given, _SIZE, 0, where), place=place)
