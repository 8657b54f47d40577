"""The `inference.GRPCInferenceService` service."""

from collections.abc import Iterator
from typing import Any, NoReturn

from nnservice import __version__
from nnservice.api.open_inference.inference import Inference
from nnservice.api.open_inference.protocol import datatype, parse_request, pb, read_parameters
from nnservice.api.routing import Context, deadline_of
from nnservice.channel.cancellation import Cancellation
from nnservice.channel.wire import pack_error
from nnservice.daemon.core import Daemon
from nnservice.daemon.quota import Quota
from nnservice.daemon.repository.repository import Repository
from nnservice.errors import Error, InvalidArgument, NotFound, Unsupported
from nnservice.model.signature import TensorSpec

SERVICE = pb.service

_EXTENSIONS = ("model_repository", "model_configuration", "parameters", "schedule_policy", "statistics")
_STATUS_ON_ERROR = ("triton_grpc_error", "true")  # metadata: end a stream at its first error, with that status


class OpenInference:
    UNPARSED = ("ModelInfer", "ModelStreamInfer")

    def __init__(self, daemon: Daemon, repository: Repository) -> None:
        self._daemon, self._repository = daemon, repository
        self._inference = Inference(daemon, repository)
        self._regions = self._inference.regions
        self._streams = Quota(daemon.settings.max_clients, "inference streams", "max-clients")

    def ServerLive(self, _: Any, context: Context) -> Any:
        return pb.ServerLiveResponse(live=True)

    def ServerReady(self, _: Any, context: Context) -> Any:
        return pb.ServerReadyResponse(ready=bool(self._daemon.readiness))

    def ServerMetadata(self, _: Any, context: Context) -> Any:
        more = ["system_shared_memory"] if self._daemon.settings.pool_root else []
        return pb.ServerMetadataResponse(name="nnservice", version=__version__, extensions=[*_EXTENSIONS, *more])

    def ModelReady(self, request: Any, context: Context) -> Any:
        versions = self._repository.served.get(request.name, {})
        return pb.ModelReadyResponse(ready=any(request.version in ("", str(number)) for number in versions))

    def ModelMetadata(self, request: Any, context: Context) -> Any:
        served = self._repository.find(request.name, request.version)
        model, version = served.model, served.version
        inputs, outputs = (
            [{"name": spec.name, "datatype": datatype(spec), "shape": _shape(spec)} for spec in specs]
            for specs in model.signature
        )
        return pb.ModelMetadataResponse(
            name=model.name, versions=[str(version)], platform=model.info.engine, inputs=inputs, outputs=outputs
        )

    def ModelConfig(self, request: Any, context: Context) -> Any:
        model = self._repository.find(request.name, request.version).model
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

    def ModelStatistics(self, request: Any, context: Context) -> Any:
        if request.name:
            chosen = [self._repository.find(request.name, request.version)]
        else:
            chosen = [one for _, each in sorted(self._repository.served.copy().items()) for one in each.values()]
        return pb.ModelStatisticsResponse(model_stats=[self._inference.statistics(each).pack() for each in chosen])

    def ModelInfer(self, message: bytes, context: Context) -> bytes:
        cancellation = Cancellation()
        context.add_callback(cancellation.cancel)
        return self._inference.answer(message, deadline_of(context), cancellation)

    def ModelStreamInfer(self, messages: Iterator[bytes], context: Context) -> Iterator[Any]:
        cancellation, deadline = Cancellation(), deadline_of(context)
        context.add_callback(cancellation.cancel)
        strict = _STATUS_ON_ERROR in context.invocation_metadata()
        with self._streams:
            for message in messages:
                try:
                    yield self._inference.answer(message, deadline, cancellation, streamed=True)
                except Error as error:
                    if strict:
                        raise
                    text, id_ = pack_error(error).message or type(error).__name__, parse_request(message)[0].id
                    yield pb.ModelStreamInferResponse(error_message=text, infer_response={"id": id_})

    def RepositoryIndex(self, request: Any, context: Context) -> Any:
        _check_repository(request.repository_name)
        rows = [row for row in self._repository.index() if row.state == "READY" or not request.ready]
        return pb.RepositoryIndexResponse(models=[row._asdict() | {"version": str(row.version)} for row in rows])

    def RepositoryModelLoad(self, request: Any, context: Context) -> Any:
        config = read_parameters(request.parameters, {"config": str}, "a load request").get("config")
        with self._daemon.admit():
            self._repository.load(_model_name(request), config)
        return pb.RepositoryModelLoadResponse()

    def RepositoryModelUnload(self, request: Any, context: Context) -> Any:
        parameters = read_parameters(request.parameters, {"unload_dependents": bool}, "an unload request")
        with self._daemon.admit():
            self._repository.unload(_model_name(request), parameters.get("unload_dependents", False))
        return pb.RepositoryModelUnloadResponse()

    def SystemSharedMemoryStatus(self, request: Any, context: Context) -> Any:
        regions = [self._regions.find(request.name)] if request.name else self._regions.named.copy().values()
        rows = {r.name: {"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.size} for r in regions}
        return pb.SystemSharedMemoryStatusResponse(regions=rows)

    def SystemSharedMemoryRegister(self, request: Any, context: Context) -> Any:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def SystemSharedMemoryUnregister(self, request: Any, context: Context) -> Any:
        self._regions.unregister(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    def CudaSharedMemoryStatus(self, request: Any, context: Context) -> Any:
        if request.name:
            raise NotFound(f"no CUDA shared memory region {request.name!r} is registered")
        return pb.CudaSharedMemoryStatusResponse()

    def CudaSharedMemoryRegister(self, _: Any, context: Context) -> NoReturn:
        raise Unsupported("CUDA shared memory is not offered; use system shared memory")

    def CudaSharedMemoryUnregister(self, _: Any, context: Context) -> Any:
        return pb.CudaSharedMemoryUnregisterResponse()

    def TraceSetting(self, _: Any, context: Context) -> NoReturn:
        raise Unsupported("tracing is not offered; see --metrics, and `nnservice inspect` for a profile")

    def LogSettings(self, _: Any, context: Context) -> NoReturn:
        raise Unsupported("the log cannot be configured while the daemon runs")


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
