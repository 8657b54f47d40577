"""Every way to run a workload, as a call to time. Each has its answer checked before it is timed."""

import functools
import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype, shared_memory

from benchmarks import bare, timing
from benchmarks.servers import Daemon, MLServer, Server, Setting, Triton
from benchmarks.timing import Call
from benchmarks.workloads import Workload
from nnservice import Client

_regions = itertools.count()


def cores() -> int:
    return len(os.sched_getaffinity(0))


class Arena(ExitStack):
    """The servers of one run, each started when it is first needed."""

    def directory(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="nnbench-")))

    @functools.cached_property
    def daemon(self) -> Daemon:
        home = self.directory()
        return self.enter_context(closing(Daemon(home, "--models", home / "models", "--pool-root", "/dev/shm")))

    @functools.cached_property
    def client(self) -> Client:
        return self.enter_context(Client(self.daemon.target))

    @functools.cached_property
    def triton(self) -> Triton:
        return self.enter_context(closing(Triton(self.directory())))

    @functools.cached_property
    def mlserver(self) -> MLServer:
        return self.enter_context(closing(MLServer(self.directory())))


class Field(ExitStack):
    """The contenders for one workload. Leaving the block unloads them all."""

    def __init__(self, arena: Arena, work: Workload) -> None:
        super().__init__()
        self.arena, self.work = arena, work
        self.engine_names = bare.BY_FORMAT[work.path.suffix]
        self._engines: dict[Setting, object] = {}
        self.expected = [output.copy() for output in self._engine(Setting(self.engine_names[0], 1)).run(work.inputs)]
        self.inputs = {f"input{index}": array for index, array in enumerate(work.inputs)}
        self.outputs = {f"output{index}": array for index, array in enumerate(self.expected)}

    def check(self, outputs: Iterable[np.ndarray]) -> None:
        self.work.check(list(outputs), self.expected)

    def _engine(self, setting: Setting):
        if setting not in self._engines:
            self._engines[setting] = bare.load(setting.engine, self.work.path, setting.threads)
        return self._engines[setting]

    def in_process(self, threads: Iterable[int] = ()) -> dict[Setting, Call]:
        """Each engine on each number of threads; by default on one and on all. One that disagrees is left out."""
        calls = {}
        for setting in map(Setting._make, itertools.product(self.engine_names, threads or sorted({1, cores()}))):
            engine = self._engine(setting)
            try:
                self.check(engine.run(self.work.inputs))
            except AssertionError as error:
                print(f"{self.work.title}: left out {setting}: {str(error).splitlines()[0]}")
            else:
                calls[setting] = engine.bind(self.work.inputs)
        return calls

    def prepare(self, client: Client | None = None, twin: bool = False, warm: bool = True, **options):
        """Our model, run until the daemon has settled on a thread count for it."""
        client, source = client or self.arena.client, self.work.twin if twin else self.work.path
        if options.get("engine") == "auto":
            with client.prepare(source) as default:
                options["samples"] = dict(zip((spec.name for spec in default.inputs), self.work.inputs, strict=True))
        model = self.enter_context(client.prepare(source, **options))
        if warm:
            timing.settle()
            run = functools.partial(model.run, self.work.inputs)
            timing.sample(run, min(1.5, max(0.2, 32 * min(timing.sample(run, 0, 2)))), 8)
        return model

    def bind(self, model, check: bool = True) -> Call:
        execution = self.enter_context(model.bind(self.work.inputs))
        execution.run()
        if check:
            self.check(execution.outputs.values())
        return execution.run

    def run(self, model) -> Call:
        self.check(model.run(self.work.inputs).values())
        return functools.partial(model.run, self.work.inputs)

    def inline(self, server: Server, name: str, inputs: Iterable[str] = (), outputs: Iterable[str] = ()) -> Call:
        """The stock tritonclient, from arrays to arrays."""
        client, wanted = self.enter_context(triton.InferenceServerClient(server.address)), list(outputs or self.outputs)
        tensors = self._declare(inputs)

        def call() -> list[np.ndarray]:
            for tensor, array in zip(tensors, self.work.inputs, strict=True):
                tensor.set_data_from_numpy(array)
            result = client.infer(name, tensors)
            return [result.as_numpy(output) for output in wanted]

        # MLServer's codec gives a vector a second axis.
        self.check(got.reshape(want.shape) for got, want in zip(call(), self.expected, strict=True))
        return call

    def shared(self, server: Server, name: str, inputs: Iterable[str] = (), outputs: Iterable[str] = ()) -> Call:
        """The stock tritonclient, with every tensor in system shared memory."""
        tensors, wanted = self._declare(inputs), list(map(triton.InferRequestedOutput, outputs or self.outputs))
        for tensor, array in zip(tensors, self.work.inputs, strict=True):
            shared_memory.set_shared_memory_region(self._region(server, tensor, array), [array])
        regions = [self._region(server, tensor, like) for tensor, like in zip(wanted, self.expected, strict=True)]
        call = functools.partial(server.client.infer, name, tensors, outputs=wanted)
        call()
        self.check(
            shared_memory.get_contents_as_numpy(region, like.dtype, like.shape).copy()
            for region, like in zip(regions, self.expected, strict=True)
        )
        return call

    def _declare(self, names: Iterable[str]) -> list[triton.InferInput]:
        return [
            triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            for name, array in zip(names or self.inputs, self.work.inputs, strict=True)
        ]

    def _region(self, server: Server, tensor, like: np.ndarray):
        name = f"nnbench-{os.getpid()}-{next(_regions)}"
        region = shared_memory.create_shared_memory_region(name, f"/{name}", like.nbytes)
        self.callback(shared_memory.destroy_shared_memory_region, region)
        server.client.register_system_shared_memory(name, f"/{name}", like.nbytes)
        self.callback(server.client.unregister_system_shared_memory, name)
        tensor.set_shared_memory(name, like.nbytes)
        return region

    def peers(self, bare_times: Mapping[Setting, float], mlserver: bool = True) -> dict[str, Call]:
        """Triton and MLServer, with the threads that suit them. MLServer gets the engine that is fastest here."""
        arena, options = self.arena, {}
        if Triton.PROGRAM and self.work.path.suffix == ".onnx":
            graph = onnx.load(self.work.path).graph
            tensors = [[tensor.name for tensor in side] for side in (graph.input, graph.output)]
            names = [self.enter_context(arena.triton.serve(self.work.path, threads)) for threads in {1, cores()}]
            options["Triton, shared memory"] = [self.shared(arena.triton, name, *tensors) for name in names]
            options["Triton, inline"] = [self.inline(arena.triton, name, *tensors) for name in names]
        if mlserver:
            best = min(bare_times, key=bare_times.__getitem__)
            single = min((setting for setting in bare_times if setting.threads == 1), key=bare_times.__getitem__)
            # Threads that barely help a bare engine can lose in a server, which needs a core for itself.
            settings = {best} if bare_times[best] < 0.7 * bare_times[single] else {best, single}
            names = [self.enter_context(arena.mlserver.serve(self.work.path, each)) for each in settings]
            options["MLServer"] = [self.inline(arena.mlserver, name) for name in names]
        return {title: calls[timing.fastest(dict(enumerate(calls)))] for title, calls in options.items()}
