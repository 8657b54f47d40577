"""Whether and how a model may be batched. It is decided once, at prepare, and kept with the compiled model."""

import functools
import json
from dataclasses import asdict, dataclass
from typing import Any

from nnservice.engines.catalogue import Format
from nnservice.engines.interface import Session
from nnservice.engines.onnx.weights import parse_sparing
from nnservice.engines.trial import disagreement, load_samples
from nnservice.errors import InvalidArgument, InvalidModel
from nnservice.memory.sealed import MAIN, Files, SealedFile
from nnservice.v1 import worker_pb2
from nnservice.worker.batching.batcher import Batcher
from nnservice.worker.batching.examples import CannotBatch
from nnservice.worker.batching.layout import BatchLayout, TensorLayout
from nnservice.worker.batching.padding import establish_padding, fills
from nnservice.worker.batching.rows import establish_rows

_FILE = "batching"
_WEIGHT_BYTES = 1 << 16  # larger constants are not read
_BFLOAT16_NOISE = 1e-2
_MAX_REASON = 500


@dataclass(frozen=True)
class Verdict:
    layout: BatchLayout | None = None
    """None if every request runs by itself."""
    warnings: tuple[str, ...] = ()

    def batcher(self, load: worker_pb2.Load) -> Batcher | None:
        options = load.options
        concurrency = max(1, load.cores // (options.threads or 1))
        return Batcher(self.layout, options.max_batch, options.batch_delay_ns, concurrency) if self.layout else None

    def export(self) -> Files:
        """A file to keep beside the compiled model, which has neither the original graph nor the samples."""
        return {_FILE: SealedFile.of([json.dumps(asdict(self)).encode()])} if self != Verdict() else {}


def judge(session: Session, load: worker_pb2.Load, files: Files) -> Verdict:
    """`files` are those that the session was opened from."""
    options = load.options
    pads, values = bool(options.pad or options.pad_auto), fills(session.inputs, options)
    if options.max_batch <= 1:
        if pads:
            raise InvalidArgument("pad is for joining requests, so it needs a max_batch above 1")
        return Verdict()
    if session.variables:
        return Verdict(None, ("requests are not batched: the model has variables",))
    if load.purpose == worker_pb2.Load.PURPOSE_COMPILED:
        return _restore(files)
    samples = load_samples(files, session.inputs, load.max_tensor_bytes)
    proto = parse_sparing(files[MAIN].view(), _WEIGHT_BYTES)[0] if Format.of(files) is Format.ONNX else None
    noise = (options.tolerance or _BFLOAT16_NOISE) if session.precision else 0
    differ = functools.partial(disagreement, session.outputs, fraction=noise)
    try:
        layout, examples = establish_rows(session, proto, samples, options.max_batch, differ)
    except CannotBatch as reason:
        return Verdict(None, (f"requests are not batched: {reason}"[:_MAX_REASON],))
    try:
        return Verdict(establish_padding(session, layout, examples, values, differ) if pads else layout)
    except CannotBatch as reason:
        return Verdict(layout, (f"only requests of equal length are batched: {reason}"[:_MAX_REASON],))


def _restore(compiled: Files) -> Verdict:
    def tensors(side: list[Any]) -> tuple[Any, ...]:
        return tuple(fields and TensorLayout(**fields | {"roles": tuple(fields["roles"])}) for fields in side)

    if _FILE not in compiled:
        raise InvalidModel("the files are not a model that this version compiled")
    fields = json.loads(bytes(compiled[_FILE].view()))
    layout = fields["layout"] and BatchLayout(**{name: tensors(side) for name, side in fields["layout"].items()})
    return Verdict(layout, tuple(fields["warnings"]))
