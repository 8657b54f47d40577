"""Tables, hashing and sampling. All are kernels, since engines disagree about bad indices and have no hash or seed."""

import numpy as np

from nnservice.model import Op
from nnservice.numerics.elements import Array, Shape, encode
from nnservice.ops.declare import FLOAT, INT, KEPT, QUANT8, Runtime, T, kernel, scalar, tensor
from nnservice.ops.farmhash import fingerprint64
from nnservice.ops.value import Fault, Value, require, require_shape

_SPARSE_WITHOUT_OFFSET, _DENSE, _SPARSE = 1, 2, 3
_KEY_BYTES = 1 << 22  # hashed at once
_LOOKUPS = tensor("lookups", INT, 1)


@kernel(
    Op.EMBEDDING_LOOKUP,
    types=FLOAT | INT | QUANT8,
    inputs=[_LOOKUPS, tensor("table", rank=(2, None))],
    outputs=[tensor("y", rank=(2, None), quantization=KEPT)],
    shape=lambda lookups, table: lookups.shape + table.shape[1:],
)
def embedding_lookup(lookups: Value, table: Value) -> Array:
    rows, count = lookups.array, table.shape[0]
    if (wrong := (rows < 0) | (rows >= count)).any():
        at = wrong.argmax()
        raise Fault(lookups, f"holds {rows[at]} at index {at}, but 'table' has rows 0 to {count - 1}")
    return table.array.take(rows, axis=0)


def _hashtable_shapes(lookups: Value, keys: Value, table: Value) -> list[Shape]:
    require_shape(keys, table.shape[:1], "one for each row of 'table'")
    return [lookups.shape + table.shape[1:], lookups.shape]


@kernel(
    Op.HASHTABLE_LOOKUP,
    types=INT | {T.TENSOR_FLOAT32, T.TENSOR_QUANT8_ASYMM},
    inputs=[_LOOKUPS, tensor("keys", INT, 1), tensor("table")],
    outputs=[tensor("y", quantization=KEPT), tensor("hits", T.TENSOR_QUANT8_ASYMM, 1)],
    shape=_hashtable_shapes,
)
def hashtable_lookup(lookups: Value, keys: Value, table: Value, y: Value) -> list[Array]:
    """A miss gives zero bytes, whatever the zero point."""
    known, wanted = keys.array, lookups.array
    if (falls := known[1:] < known[:-1]).any():
        at = falls.argmax()
        raise Fault(keys, f"holds {known[at]} before {known[at + 1]} at index {at}, but must be in ascending order")
    rows = known.searchsorted(wanted)
    hits = rows < known.searchsorted(wanted, "right")
    found = np.zeros(y.shape, table.array.dtype)
    found[hits] = table.array[rows[hits]]
    return [found, hits]


def _projection_shape(seeds: Value, x: Value, weights: Value | None, kind: int) -> Shape:
    functions, bits = seeds.shape
    require(bits <= 32, seeds, f"has {bits} bits for each function, but must have at most 32")
    if weights:
        require_shape(weights, x.shape[:1], "one for each row of 'x'")
    if kind == _SPARSE:
        require(
            functions << bits <= 1 << 32, seeds, f"has {functions} functions of {bits} bits, which overflow 32 bits"
        )
    return (seeds.size if kind == _DENSE else functions,)


@kernel(
    Op.LSH_PROJECTION,
    types=FLOAT,
    inputs=[
        tensor("seeds", rank=2),
        tensor("x", FLOAT | INT | {T.TENSOR_QUANT8_ASYMM}),
        tensor("weights", rank=1, optional=True),
        scalar("kind", choices=[_SPARSE_WITHOUT_OFFSET, _DENSE, _SPARSE]),
    ],
    outputs=[tensor("y", INT, 1)],
    shape=_projection_shape,
)
def lsh_projection(runtime: Runtime, seeds: Value, x: Value, weights: Value | None, kind: int) -> Array:
    """A bit is the sign of the weighted sum of the hashes of its seed and each row, as little-endian bytes."""
    prefixes = np.frombuffer(encode(seeds.real), np.uint8).reshape(-1, 1, 4)
    rows = np.frombuffer(encode(x.array), np.uint8).reshape(x.shape[0], -1) if x.size else np.empty((0, 1), np.uint8)
    factors = weights.array[: len(rows)].astype(np.float64) if weights else np.ones(len(rows))
    scores, together = np.empty(len(prefixes)), max(_KEY_BYTES // (rows.size + 4 * len(rows) + 1), 1)
    for first in range(0, len(prefixes), together):
        runtime.check()
        some = prefixes[first : first + together]
        keys = np.empty((len(some), len(rows), 4 + rows.shape[1]), np.uint8)
        keys[..., :4], keys[..., 4:] = some, rows
        hashes = fingerprint64(keys.reshape(-1, keys.shape[2])).view(np.int64).reshape(keys.shape[:2])
        scores[first : first + together] = hashes.astype(np.float64) @ factors
    signs: Array = scores > 0
    if kind == _DENSE:
        return signs
    functions, bits = seeds.shape
    offsets = np.arange(functions, dtype=np.int64) << bits if kind == _SPARSE else 0
    signatures: Array = signs.reshape(seeds.shape) @ (1 << np.arange(bits, dtype=np.int64))[::-1] + offsets
    return signatures.astype(np.int32)


def _sample_shape(logits: Value, count: int, seeds: Value) -> Shape:
    require_shape(seeds, (2,))
    return logits.shape[0], count


@kernel(
    Op.RANDOM_MULTINOMIAL,
    types=FLOAT,
    inputs=[tensor("logits", rank=2), scalar("count", least=0), tensor("seeds", INT, 1)],
    outputs=[tensor("y", INT, 2)],
    shape=_sample_shape,
)
def random_multinomial(logits: Value, seeds: Value, y: Value) -> Array:
    """The same seeds give the same samples, but two zeros give fresh ones. Only finite classes are drawn."""
    values = np.where(np.isfinite(logits.real), logits.real.astype(np.float64), -np.inf)
    peaks = values.max(axis=1, keepdims=True, initial=-np.inf)
    if not np.isfinite(peaks).all():
        raise Fault(logits, f"has no finite value in row {peaks.argmin()}, so there is no class to draw")
    totals = np.exp(values - peaks).cumsum(axis=1)
    generator = np.random.default_rng(seeds.array.astype(np.uint32).tolist() if seeds.array.any() else None)
    targets = generator.random(y.shape) * totals[:, -1:]
    return np.stack([total.searchsorted(target, "right") for total, target in zip(totals, targets, strict=True)])
