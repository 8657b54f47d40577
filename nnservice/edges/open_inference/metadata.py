"""What the protocol says about a served model."""

import time
from collections.abc import Iterable
from typing import Any

from nnservice.daemon.repository.config.tensors import DATA_TYPES, Declared
from nnservice.daemon.repository.served import Served
from nnservice.edges.open_inference.protocol import datatype, pb

_LONGEST = (1 << 64) - 1  # nanoseconds that the message can hold


def model_metadata(served: Served, versions: Iterable[int]) -> Any:
    inputs, outputs = (
        [{"name": spec.name, "datatype": datatype(spec.name, spec.type), "shape": spec.dims} for spec in specs]
        for specs in (served.interface.inputs, served.interface.outputs)
    )
    platform = served.info.engine if served.config is None else served.config.platform
    numbers = map(str, sorted(versions))
    return pb.ModelMetadataResponse(
        name=served.name, versions=numbers, platform=platform, inputs=inputs, outputs=outputs
    )


def model_config(served: Served) -> Any:
    """For a model that has no config, one is made up from its tensors and options."""
    interface, info = served.interface, served.info
    for spec in (*interface.inputs, *interface.outputs):
        datatype(spec.name, spec.type)  # which refuses one that the protocol lacks
    if served.config is not None:
        return served.config
    batched = served.batched and info.options.max_batch > 1

    def describe(spec: Declared) -> dict[str, Any]:
        return {"name": spec.name, "data_type": DATA_TYPES[spec.type], "dims": spec.dims[batched:]}

    return pb.ModelConfig(
        name=served.name,
        platform=info.engine,
        backend=info.engine,
        max_batch_size=info.options.max_batch * batched,
        input=[describe(spec) | {"optional": spec.optional} for spec in interface.inputs],
        output=map(describe, interface.outputs),
    )


def model_statistics(served: Served) -> Any:
    totals = served.statistics
    success_ns = int(totals.success_seconds * 1e9)
    queue_ns, engine_ns = (min(ns, _LONGEST) for ns in (totals.queue_ns, totals.engine_ns))  # as workers say
    copying_ns = max(0, success_ns - queue_ns - engine_ns)  # and the way to the worker and back
    durations = {
        "success": (totals.successes, success_ns),
        "fail": (totals.failures, int(totals.failure_seconds * 1e9)),
        "queue": (totals.successes, queue_ns),
        "compute_input": (totals.successes, copying_ns),
        "compute_infer": (totals.successes, engine_ns),
        "compute_output": (totals.successes, 0),
    }
    runs = served.model.relayed_runs - totals.earlier_runs if served.model else totals.successes
    return pb.ModelStatistics(
        name=served.name,
        version=str(served.version),
        last_inference=totals.last_request and int((time.time() - time.monotonic() + totals.last_request) * 1000),
        inference_count=totals.rows,
        execution_count=min(runs, totals.successes),
        inference_stats={key: {"count": count, "ns": ns} for key, (count, ns) in durations.items()},
    )
