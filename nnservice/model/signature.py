"""What a prepared model takes and gives, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnservice.numerics.elements import ElementType, Shape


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

    @property
    def fixed_shape(self) -> Shape | None:
        """The shape, if every extent is known."""
        known = tuple(extent for extent in self.shape or () if isinstance(extent, int))
        return known if known == self.shape else None

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(want, str) or want == got for want, got in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        extents = "..." if self.shape is None else ", ".join(str(extent) or "?" for extent in self.shape)
        return f"{self.type}[{extents}]"
