"""The `inference.GRPCInferenceService` service."""

import time
from typing import Any, NoReturn

from nnservice import __version__
from nnservice.channel.wire import pack_error
from nnservice.daemon.repository.served import Served
from nnservice.daemon.service import InferenceService
from nnservice.edges.calls import unary
from nnservice.edges.open_inference.inference import StreamedRequest, UnaryRequest
from nnservice.edges.open_inference.protocol import datatype, pb, read_parameters
from nnservice.edges.transport.call import Call
from nnservice.errors import Error, InvalidArgument, NotFound, Unsupported
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Bytes

SERVICE = pb.service

_EXTENSIONS = ("model_repository", "model_configuration", "parameters", "schedule_policy", "statistics")


class OpenInferenceEdge:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._repository = service, service.repository

    @unary(pb.ServerLiveRequest)
    async def ServerLive(self, call: Call, _: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    @unary(pb.ServerReadyRequest)
    async def ServerReady(self, call: Call, _: Any) -> Any:
        return pb.ServerReadyResponse(ready=bool(self._service.readiness))

    @unary(pb.ServerMetadataRequest)
    async def ServerMetadata(self, call: Call, _: Any) -> Any:
        more = ["system_shared_memory"] if self._service.settings.pool_root else []
        return pb.ServerMetadataResponse(name="nnservice", version=__version__, extensions=[*_EXTENSIONS, *more])

    @unary(pb.ModelReadyRequest)
    async def ModelReady(self, call: Call, request: Any) -> Any:
        versions = self._repository.served.get(request.name, {})
        return pb.ModelReadyResponse(ready=any(request.version in ("", str(number)) for number in versions))

    @unary(pb.ModelMetadataRequest)
    async def ModelMetadata(self, call: Call, request: Any) -> Any:
        served = self._repository.find(request.name, request.version)
        model, version = self._service.find_model(call.caller, request.name, request.version), served.version
        inputs, outputs = (
            [{"name": spec.name, "datatype": datatype(spec), "shape": _shape(spec)} for spec in specs]
            for specs in model.signature
        )
        return pb.ModelMetadataResponse(
            name=model.name, versions=[str(version)], platform=model.info.engine, inputs=inputs, outputs=outputs
        )

    @unary(pb.ModelConfigRequest)
    async def ModelConfig(self, call: Call, request: Any) -> Any:
        model = self._service.find_model(call.caller, request.name, request.version)
        specs, engine = model.signature, model.info.engine
        batched = model.options.max_batch > 1 and all(
            spec.shape and isinstance(spec.shape[0], str) for spec in (*specs.inputs, *specs.outputs)
        )

        def describe(spec: TensorSpec) -> dict[str, Any]:
            kind = datatype(spec).replace("BYTES", "STRING")
            return {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": _shape(spec)[batched:]}

        config = pb.ModelConfig(
            name=model.name,
            platform=engine,
            backend=engine,
            max_batch_size=model.options.max_batch * batched,
            input=[describe(spec) | {"optional": spec.optional} for spec in specs.inputs],
            output=map(describe, specs.outputs),
        )
        return pb.ModelConfigResponse(config=config)

    @unary(pb.ModelStatisticsRequest)
    async def ModelStatistics(self, call: Call, request: Any) -> Any:
        if request.name:
            chosen = [self._repository.find(request.name, request.version)]
        else:
            chosen = [one for _, each in sorted(self._repository.served.copy().items()) for one in each.values()]
        return pb.ModelStatisticsResponse(model_stats=map(_statistics, chosen))

    def ModelInfer(self, call: Call, message: Bytes) -> None:
        self._service.infer(UnaryRequest(call, message))

    async def ModelStreamInfer(self, call: Call) -> None:
        strict = call.headers.get(b"triton_grpc_error") == b"true"  # end the stream at its first error
        with self._service.open_call_stream(call.caller):
            async for message in call:
                id_ = ""
                try:
                    id_ = (request := StreamedRequest(call, message)).id
                    async with request.answered(self._service.infer) as layout:
                        await request.send_outputs(layout)
                except Error as error:
                    if strict:
                        raise
                    text = pack_error(error).message or type(error).__name__
                    failure = pb.ModelStreamInferResponse(error_message=text, infer_response={"id": id_})
                    await call.write([failure.SerializeToString()])

    @unary(pb.RepositoryIndexRequest)
    async def RepositoryIndex(self, call: Call, request: Any) -> Any:
        _check_repository(request.repository_name)
        rows = [row for row in self._repository.index() if row.state == "READY" or not request.ready]
        return pb.RepositoryIndexResponse(models=[row._asdict() | {"version": str(row.version)} for row in rows])

    @unary(pb.RepositoryModelLoadRequest)
    async def RepositoryModelLoad(self, call: Call, request: Any) -> Any:
        config = read_parameters(request.parameters, {"config": str}, "a load request").get("config")
        await self._service.load(call.caller, _model_name(request), config)
        return pb.RepositoryModelLoadResponse()

    @unary(pb.RepositoryModelUnloadRequest)
    async def RepositoryModelUnload(self, call: Call, request: Any) -> Any:
        parameters = read_parameters(request.parameters, {"unload_dependents": bool}, "an unload request")
        await self._service.unload(call.caller, _model_name(request), parameters.get("unload_dependents", False))
        return pb.RepositoryModelUnloadResponse()

    @unary(pb.SystemSharedMemoryStatusRequest)
    async def SystemSharedMemoryStatus(self, call: Call, request: Any) -> Any:
        rows = {
            name: {"name": name, "key": key, "offset": entry.spec.offset, "byte_size": entry.spec.size}
            for name, key, entry in self._service.regions(call.caller, request.name)
        }
        return pb.SystemSharedMemoryStatusResponse(regions=rows)

    @unary(pb.SystemSharedMemoryRegisterRequest)
    async def SystemSharedMemoryRegister(self, call: Call, request: Any) -> Any:
        await self._service.register_region(call.caller, request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    @unary(pb.SystemSharedMemoryUnregisterRequest)
    async def SystemSharedMemoryUnregister(self, call: Call, request: Any) -> Any:
        self._service.unregister_region(call.caller, request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    @unary(pb.CudaSharedMemoryStatusRequest)
    async def CudaSharedMemoryStatus(self, call: Call, request: Any) -> Any:
        if request.name:
            raise NotFound(f"no CUDA shared memory region {request.name!r} is registered")
        return pb.CudaSharedMemoryStatusResponse()

    @unary(pb.CudaSharedMemoryRegisterRequest)
    async def CudaSharedMemoryRegister(self, call: Call, _: Any) -> NoReturn:
        raise Unsupported("CUDA shared memory is not offered; use system shared memory")

    @unary(pb.CudaSharedMemoryUnregisterRequest)
    async def CudaSharedMemoryUnregister(self, call: Call, _: Any) -> Any:
        return pb.CudaSharedMemoryUnregisterResponse()

    @unary(pb.TraceSettingRequest)
    async def TraceSetting(self, call: Call, _: Any) -> NoReturn:
        raise Unsupported("tracing is set by the daemon's OTEL_* variables, and not while it runs")

    @unary(pb.LogSettingsRequest)
    async def LogSettings(self, call: Call, _: Any) -> NoReturn:
        raise Unsupported("the log cannot be configured while the daemon runs")


def _statistics(served: Served) -> Any:
    totals = served.statistics
    success_ns = int(totals.success_seconds * 1e9)
    copying_ns = max(0, success_ns - totals.queue_ns - totals.engine_ns)  # and the way to the worker and back
    durations = {
        "success": (totals.successes, success_ns),
        "fail": (totals.failures, int(totals.failure_seconds * 1e9)),
        "queue": (totals.successes, totals.queue_ns),
        "compute_input": (totals.successes, copying_ns),
        "compute_infer": (totals.successes, totals.engine_ns),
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


def _shape(spec: TensorSpec) -> list[int]:
    """The protocol cannot say that a rank is unknown."""
    return [-1] if spec.shape is None else [-1 if isinstance(extent, str) else extent for extent in spec.shape]


def _check_repository(name: str) -> None:
    if name:
        raise Unsupported(f"the daemon has one repository, so leave out the name {name!r}")


def _model_name(request: Any) -> str:
    """KServe's clients put it in the field where Triton's would name a repository."""
    if request.model_name:
        _check_repository(request.repository_name)
    if not (name := str(request.model_name or request.repository_name)):
        raise InvalidArgument("the request names no model")
    return name
