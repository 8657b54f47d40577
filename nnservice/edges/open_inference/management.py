"""Every call of the protocol but inference, each from its request message to its response. gRPC and REST share them."""

from typing import Any, NoReturn

from nnservice import __version__
from nnservice.daemon.caller import Caller
from nnservice.daemon.service import InferenceService
from nnservice.edges.open_inference.metadata import model_config, model_metadata, model_statistics
from nnservice.edges.open_inference.protocol import parameter, pb
from nnservice.errors import InvalidArgument, NotFound, Unsupported

_EXTENSIONS = (
    "classification",
    "model_repository(unload_dependents)",
    "model_repository",
    "model_configuration",
    "parameters",
    "schedule_policy",
    "statistics",
)


class Management:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._repository = service, service.repository

    async def ServerLive(self, caller: Caller, _: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, caller: Caller, _: Any) -> Any:
        return pb.ServerReadyResponse(ready=bool(self._service.readiness))

    async def ServerMetadata(self, caller: Caller, _: Any) -> Any:
        more = ["system_shared_memory"] if self._service.settings.pool_root else []
        return pb.ServerMetadataResponse(name="nnservice", version=__version__, extensions=[*_EXTENSIONS, *more])

    async def ModelReady(self, caller: Caller, request: Any) -> Any:
        versions = self._repository.served.get(request.name, {})
        return pb.ModelReadyResponse(ready=any(request.version in ("", str(number)) for number in versions))

    async def ModelMetadata(self, caller: Caller, request: Any) -> Any:
        served = self._repository.find(request.name, request.version)
        return model_metadata(
            served, [served.version] if request.version else self._repository.served.get(served.name, ())
        )

    async def ModelConfig(self, caller: Caller, request: Any) -> Any:
        return pb.ModelConfigResponse(config=model_config(self._repository.find(request.name, request.version)))

    async def ModelStatistics(self, caller: Caller, request: Any) -> Any:
        if request.name:
            chosen = [self._repository.find(request.name, request.version)]
        else:
            chosen = [one for _, each in sorted(self._repository.served.copy().items()) for one in each.values()]
        return pb.ModelStatisticsResponse(model_stats=map(model_statistics, chosen))

    async def RepositoryIndex(self, caller: Caller, request: Any) -> Any:
        _check_repository(request.repository_name)
        rows = [row for row in self._repository.index() if row.state == "READY" or not request.ready]
        return pb.RepositoryIndexResponse(models=[row._asdict() | {"version": str(row.version)} for row in rows])

    async def RepositoryModelLoad(self, caller: Caller, request: Any) -> Any:
        if any(key.startswith("file:") for key in request.parameters):
            raise Unsupported("a load request cannot bring files; put them in --models")
        config = parameter(request, "config", "", "a load request") or None
        await self._service.load(caller, _model_name(request), config)
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, caller: Caller, request: Any) -> Any:
        with_steps = parameter(request, "unload_dependents", False, "an unload request")
        await self._service.unload(caller, _model_name(request), with_steps)
        return pb.RepositoryModelUnloadResponse()

    async def SystemSharedMemoryStatus(self, caller: Caller, request: Any) -> Any:
        rows = {
            name: {"name": name, "key": key, "offset": entry.spec.offset, "byte_size": entry.spec.size}
            for name, key, entry in self._service.regions(caller, request.name)
        }
        return pb.SystemSharedMemoryStatusResponse(regions=rows)

    async def SystemSharedMemoryRegister(self, caller: Caller, request: Any) -> Any:
        await self._service.register_region(caller, request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def SystemSharedMemoryUnregister(self, caller: Caller, request: Any) -> Any:
        self._service.unregister_region(caller, request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def CudaSharedMemoryStatus(self, caller: Caller, request: Any) -> Any:
        if request.name:
            raise NotFound(f"no CUDA shared memory region {request.name!r} is registered")
        return pb.CudaSharedMemoryStatusResponse()

    async def CudaSharedMemoryRegister(self, caller: Caller, _: Any) -> NoReturn:
        raise Unsupported("CUDA shared memory is not offered; use system shared memory")

    async def CudaSharedMemoryUnregister(self, caller: Caller, _: Any) -> Any:
        return pb.CudaSharedMemoryUnregisterResponse()

    async def TraceSetting(self, caller: Caller, _: Any) -> NoReturn:
        raise Unsupported("tracing is set by the daemon's OTEL_* variables, and not while it runs")

    async def LogSettings(self, caller: Caller, _: Any) -> NoReturn:
        raise Unsupported("the log cannot be configured while the daemon runs")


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
