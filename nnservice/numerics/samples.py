"""Made-up inputs, for timing a model when the caller has given none."""

import numpy as np

from nnservice.numerics.elements import Array, ElementType, Shape


def generate(element: ElementType, shape: Shape, integer: int = 1) -> Array:
    """Seeded noise for floats and bytes. Wider integers are likely indices, lengths or masks, so all are `integer`."""
    random, dtype = np.random.default_rng(0), element.dtype
    if element is ElementType.STRING:
        return np.full(shape, "a", object)
    if "float" in dtype.name:
        return np.asarray(random.random(shape, np.float32), dtype)
    if element in (ElementType.UINT8, ElementType.INT8) and integer:
        return random.integers(0, 256, shape, np.uint8).view(dtype)
    return np.full(shape, integer, dtype)
