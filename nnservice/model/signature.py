"""What a prepared model takes and gives, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nnservice.channel.wire import Argument
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import ElementType, Shape
from nnservice.v1 import service_pb2 as pb

_UNKNOWN_ROOM = 1 << 16
_LARGEST_GUESS = 1 << 28


@dataclass(frozen=True)
class TensorSpec:
    name: str
    type: ElementType
    shape: tuple[int | str, ...] | None
    """None for an unknown rank. An unknown extent is a string: its symbolic name, or "" if it has none."""
    optional: bool = False
    """An input that a request may leave out."""
    scale: float = 0.0
    zero_point: int = 0
    aliases: tuple[str, ...] = ()
    """Other names by which a request may refer to it. None is a name or an alias of another input, or output."""

    @property
    def fixed_shape(self) -> Shape | None:
        """The shape, if every extent is known."""
        known = tuple(extent for extent in self.shape or () if isinstance(extent, int))
        return known if known == self.shape else None

    @property
    def can_be_wrong(self) -> bool:
        """Whether an input that matches can still make a model fail: by a free size, or as an index or a string."""
        return self.fixed_shape is None or "float" not in str(self.type)

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(want, str) or want == got for want, got in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        extents = "..." if self.shape is None else ", ".join(str(extent) or "?" for extent in self.shape)
        return f"{self.type}[{extents}]"

    def pack(self) -> pb.TensorInfo:
        shape = self.shape or ()
        return pb.TensorInfo(
            name=self.name,
            type=self.type.value,  # type: ignore[arg-type]
            shape=[-1 if isinstance(extent, str) else extent for extent in shape],
            extent_names=[extent if isinstance(extent, str) else "" for extent in shape],
            unknown_rank=self.shape is None,
            optional=self.optional,
            scale=self.scale,
            zero_point=self.zero_point,
            aliases=self.aliases,
        )

    @classmethod
    def unpack(cls, packed: pb.TensorInfo) -> "TensorSpec":
        extents = zip(packed.shape, packed.extent_names, strict=True)
        shape = None if packed.unknown_rank else tuple(name if extent < 0 else extent for extent, name in extents)
        element, aliases = ElementType(packed.type), tuple(packed.aliases)
        return cls(packed.name, element, shape, packed.optional, packed.scale, packed.zero_point, aliases)

    def check_shape(self, shape: Shape) -> Shape:
        """The shape of an argument for this input, which may leave it out if it is fixed."""
        shape = shape or self.fixed_shape or ()
        if not self.admits(shape):
            raise InvalidArgument(f"input {self.name!r} has shape {list(shape)}, but the model takes {self}")
        return shape


class Signature(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @classmethod
    def unpack(cls, info: pb.ModelInfo) -> "Signature":
        return cls(tuple(map(TensorSpec.unpack, info.inputs)), tuple(map(TensorSpec.unpack, info.outputs)))

    def output_sizes(self, inputs: Sequence[Argument], outputs: Sequence[Argument]) -> list[int]:
        """The room that each output probably needs; a wrong guess costs one repeated run."""
        named = {
            name: extent
            for spec, argument in zip(self.inputs, inputs, strict=True)
            for name, extent in zip(spec.shape or (), argument.shape, strict=False)
            if name and isinstance(name, str)
        }
        unknown = max(_UNKNOWN_ROOM, min(max((argument.length for argument in inputs), default=0), _LARGEST_GUESS))

        def room(spec: TensorSpec, element: ElementType) -> int:
            shape = [named.get(extent, -1) if isinstance(extent, str) else extent for extent in spec.shape or ()]
            if spec.shape is None or -1 in shape or element is ElementType.STRING:
                return unknown
            return element.nbytes(shape) if spec.fixed_shape else min(element.nbytes(shape), _LARGEST_GUESS)

        pairs = zip(self.outputs, outputs, strict=True)
        return [output.length if output.spills else room(spec, output.type) for spec, output in pairs]


def with_names(specs: Sequence[TensorSpec], names: Sequence[Sequence[str]], role: str) -> tuple[TensorSpec, ...]:
    """Call each tensor by the first of its names that no earlier one has taken; the others become its aliases."""
    taken: dict[str, None] = {}  # in order
    for position, candidates in enumerate(names):
        spare = f"{role}{position}"
        while spare in taken:
            spare += "_"
        taken[next((name for name in candidates if name and name not in taken), spare)] = None
    named = []
    for spec, name, candidates in zip(specs, list(taken), names, strict=True):
        aliases = dict.fromkeys(alias for alias in candidates if alias and alias not in taken)
        taken |= aliases
        named.append(replace(spec, name=name, aliases=tuple(aliases)))
    return tuple(named)


def index_of(specs: Sequence[TensorSpec], name: object, role: str) -> int:
    for index, spec in enumerate(specs):
        if spec.name == name or name in spec.aliases:
            return index
    known = ", ".join(repr(spec.name) for spec in specs) or "none"
    raise InvalidArgument(f"the model has no {role} {name!r}; its {role}s are {known}")


def positions_of(specs: Sequence[TensorSpec], named: Sequence[Any], role: str) -> list[int]:
    """Where each of a request's tensors belongs, by its `name`."""
    positions = [index_of(specs, tensor.name, role) for tensor in named[: len(specs) + 1]]
    if len(set(positions)) != len(named):
        raise InvalidArgument(f"the request names an {role} twice")
    return positions
