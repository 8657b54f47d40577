"""What a caller may ask of `prepare` and of an execution, checked and packed, and what comes back besides outputs."""

from collections.abc import Mapping
from numbers import Real
from time import monotonic
from typing import Any, Literal, NamedTuple, TypedDict

from nnservice.channel.options import DEFAULT_OPTIONS, RunOptions
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Shape
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

Priority = Literal["low", "medium", "high"]


class ModelOptions(TypedDict, total=False):
    """These and the model's content decide its id. None leaves a choice to the daemon."""

    engine: str | None
    device: str | None
    precision: str | None
    threads: int | None
    preference: Literal["fast_single_answer", "sustained_speed", "low_power"] | None
    max_batch: int | None
    signature: str | None
    pad: Mapping[str, float] | Literal["auto"] | None
    tolerance: float | None
    state: Mapping[str, str] | Literal["auto"] | None


class Timing(NamedTuple):
    """In seconds. `driver` is all the time in the worker, and includes the others."""

    driver: float
    engine: float
    queue: float
    conversion: float
    batch_rows: int = 0
    """The size of the batch that it ran in."""

    @classmethod
    def of(cls, result: execution_pb2.Result) -> "Timing":
        packed = result.timing
        times = (packed.driver_ns, packed.engine_ns, packed.queue_ns, packed.conversion_ns)
        return cls._make([*(nanoseconds / 1e9 for nanoseconds in times), packed.batch_rows])


class Result(NamedTuple):
    shapes: dict[str, Shape]
    timing: Timing | None


class Metadata(NamedTuple):
    """What a model's file says about itself."""

    producer: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    properties: dict[str, str]
    labels: dict[str, list[str] | list[int]]
    """By output: the class that each index of its last axis stands for."""

    @classmethod
    def unpack(cls, packed: pb.ModelMetadata) -> "Metadata":
        labels: dict[str, Any] = {output: list(each.names or each.numbers) for output, each in packed.labels.items()}
        fields: dict[str, Any] = {name: getattr(packed, name) for name in cls._fields}
        return cls(**fields)._replace(properties=dict(packed.properties), labels=labels)


def deadline_of(timeout: float | None) -> float | None:
    if timeout is not None and (not isinstance(timeout, float | int | Real) or timeout != timeout):
        raise InvalidArgument(f"the timeout is {timeout!r}, but must be a number of seconds")
    return None if timeout is None else monotonic() + timeout


def run_options(timeout: float | None, loop_timeout: float | None, measure: bool) -> RunOptions:
    if timeout is None and loop_timeout is None and not measure:
        return DEFAULT_OPTIONS
    if loop_timeout is not None and not (isinstance(loop_timeout, Real) and loop_timeout > 0):
        raise InvalidArgument(f"the loop timeout is {loop_timeout!r}, but must be a number above 0")
    return RunOptions(deadline_of(timeout), loop_timeout, measure)


def prepare_request(
    priority: Priority, options: ModelOptions, cache_token: bytes | None = None, name: str | None = None
) -> pb.PrepareRequest:
    """The first message of a model, without any of its files."""
    chosen: dict[str, Any] = {option: value for option, value in options.items() if value is not None}
    if unknown := chosen.keys() - ModelOptions.__annotations__.keys():
        raise InvalidArgument(f"{min(unknown)!r} is not an option; there are {', '.join(ModelOptions.__annotations__)}")
    if "preference" in chosen:
        chosen["preference"] = _member(pb.Preference, "PREFERENCE_", chosen["preference"])
    for option in ("pad", "state"):
        if chosen.get(option) == "auto":
            chosen[f"{option}_auto"] = bool(chosen.pop(option))
        elif not isinstance(chosen.get(option, {}), Mapping):
            raise InvalidArgument(f"`{option}` is {chosen[option]!r}, but must be 'auto' or a mapping by input name")
    try:
        return pb.PrepareRequest(
            options=pb.ModelOptions(**chosen),
            priority=_member(pb.Priority, "PRIORITY_", priority),
            cache_token=cache_token,
            name=name,
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the options {chosen}, the name or the cache token are wrong: {error}") from None


def _member(enum: Any, prefix: str, value: object) -> str:
    names = [name.removeprefix(prefix).lower() for name in enum.keys()[1:]]
    if str(value).lower() not in names:
        raise InvalidArgument(f"{value!r} is not a {prefix.rstrip('_').lower()}; there are {', '.join(names)}")
    return prefix + str(value).upper()
