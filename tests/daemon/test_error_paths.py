"""A request that goes wrong ends once, on time, with the right error, and leaves nothing behind for the next."""

import asyncio
import contextlib
import os
import queue
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.grpc as triton

from nnservice import Client, errors
from nnservice.channel import worker_stats
from nnservice.channel.pipeline import Pipeline
from nnservice.daemon.caller import Caller
from nnservice.daemon.request import DescribedRequest, Description, Place, Tensor
from nnservice.daemon.service import InferenceService
from nnservice.daemon.settings import Settings
from nnservice.edges.wire_format import as_field
from nnservice.memory.pool import new_ashmem
from nnservice.v1 import execution_pb2 as ex
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import side_pb2
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32
from tests.wire import Grpc, Side, at, refused


@contextlib.asynccontextmanager
async def serving(graph, **settings):
    """A service with no transport, a caller with a lease, and the id of the prepared graph."""

    async def pieces():
        yield pb.PrepareRequest(data=graph.SerializeToString())

    service = InferenceService(Settings(drain_timeout=1, **settings))
    try:
        caller = Caller(lease=service.open_lease(Caller()).token)
        async with asyncio.timeout(60):
            yield service, caller, (await service.prepare(caller, pieces())).id
    finally:
        await service.close()


async def run(service, caller, model, *arrays, **described):
    inputs = [Tensor("", None, array.shape, array.nbytes) for array in arrays]
    request = DescribedRequest(caller, Description(model, inputs, **described), [array.tobytes() for array in arrays])
    async with request.answered(service.infer) as layout:
        return bytes(layout.outputs[0] or b"")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_a_large_input_with_two_sources_has_the_last_and_leaks_no_request(daemon):
    with Side(daemon) as side:
        model, (pool, memory) = side.grpc.prepare(graphs.add(1)), side.pool()
        memory[:4] = f32(41).tobytes()
        both = [ex.Argument(data=bytes(1 << 16)).SerializeToString(), at(pool, 0, 4, 1).SerializeToString()]
        request = pb.ExecuteRequest(model=model).SerializeToString()
        request += b"".join(as_field(pb.ExecuteRequest.INPUTS_FIELD_NUMBER, both))
        for _ in range(2):  # the second finds its plan and its layout
            assert side.grpc.Execute(request).outputs[0].data == f32(42).tobytes()


def test_a_million_empty_arguments_are_refused_before_any_is_looked_at(daemon):
    with Grpc(daemon.target) as grpc:
        for field in (pb.ExecuteRequest.INPUTS_FIELD_NUMBER, pb.ExecuteRequest.OUTPUTS_FIELD_NUMBER):
            with refused("RESOURCE_EXHAUSTED", "1000000 arguments do not fit"):
                grpc.Execute(b"".join(as_field(field, [])) * 1_000_000)


def test_a_deadline_holds_while_inputs_are_awaited(daemon):
    with Grpc(daemon.target) as grpc:
        late = {"inputs": [{"streamed": 4, "shape": [1]}], "control": {"timeout_ns": 10**7}}
        steps = queue.Queue()
        steps.put(pb.StreamRequest(execute={"model": grpc.prepare(graphs.add(1)), **late}))
        try:
            reply = next(grpc.ExecuteStream(iter(steps.get, None), timeout=20))
        finally:
            steps.put(None)

    assert reply.result.error.kind == ex.Error.KIND_MISSED_DEADLINE


def test_a_deadline_and_a_cancellation_hold_while_a_buffer_is_busy():
    async def main():
        async with serving(graphs.count()) as (service, caller, model):
            asked = pb.AllocateRequest(roles=[{"model": model, "name": "y", "output": True}], shape=[1])
            outputs = [Tensor("y", place=Place((await service.allocate_buffer(caller, asked)).id))]

            def count(n, **options):
                return asyncio.create_task(run(service, caller, model, np.int64(n), f32(0), outputs=outputs, **options))

            endless, cancelled = count(graphs.FOREVER), count(1)
            with pytest.raises(errors.MissedDeadline):
                await count(1, timeout=0.2)
            cancelled.cancel()
            await until(lambda: service.limits.requests.used == 1)
            endless.cancel()
            await count(1)

    asyncio.run(main())


def test_a_deadline_holds_while_another_interrupted_request_is_repeated():
    async def main():
        async with serving(graphs.count()) as (service, caller, model):
            endless, timed = (
                asyncio.create_task(run(service, caller, model, np.int64(graphs.FOREVER), f32(0), timeout=timeout))
                for timeout in (0, 1)
            )
            worker = service.find_model(caller, model).current
            await until(lambda: worker.busy)
            os.kill(worker.pid, signal.SIGKILL)
            with pytest.raises(errors.MissedDeadline):
                await timed
            endless.cancel()

    asyncio.run(main())


def test_no_output_lies_on_bytes_of_an_earlier_request():
    """With `bind_only` nothing is written, as if the engine had left the whole output unwritten."""

    async def main():
        async with serving(graphs.add(1)) as (service, caller, model):
            for length in (16, 1 << 20):
                await run(service, caller, model, np.ones(length, np.float32))
                service.plans.discard(lambda plan: True)
                await asyncio.sleep(0.2)  # large outputs are cleared in a thread
                asked = Description(model, [Tensor("x", None, (length,), 4 * length)], bind_only=True)
                async with DescribedRequest(caller, asked, [bytes(4 * length)]).answered(service.infer) as layout:
                    assert not any(layout.output_block.memory)

    asyncio.run(main())


def test_an_output_too_large_for_memory_fails_no_later_request():
    async def main():
        async with serving(graphs.ramp(), max_memory=8 << 20) as (service, caller, model):
            with pytest.raises(errors.ResourceExhausted):
                await run(service, caller, model, np.int64(4 << 20))
            answers = await asyncio.gather(*(run(service, caller, model, np.int64(1)) for _ in range(3)))
            assert not any(b"".join(answers))

    asyncio.run(main())


def test_one_user_cannot_take_all_the_memory_with_inputs_that_never_come():
    async def never():
        yield await asyncio.Future()

    async def main():
        async with serving(graphs.add(1), max_memory=64 << 20) as (service, _, model):
            service.limits.users.update(["token:greedy", "token:other"])

            async def announce():
                asked = Description(model, [Tensor("x", None, (1 << 18,), 1 << 20)])
                request = DescribedRequest(Caller("token:greedy"), asked, [never()])
                request.streamed = True
                with pytest.raises(errors.ResourceExhausted):
                    async with request.answered(service.infer):
                        pass

            announced = [asyncio.create_task(announce()) for _ in range(40)]
            await asyncio.wait(announced, return_when=asyncio.FIRST_COMPLETED)
            assert await run(service, Caller("token:other"), model, np.zeros(1 << 19, np.float32))
            for task in announced:
                task.cancel()

    asyncio.run(main())


def test_one_user_cannot_take_every_channel_to_a_model(monkeypatch):
    monkeypatch.setattr(worker_stats, "MAX_BURSTS", 8)

    async def main():
        async with serving(graphs.add(1)) as (service, _, model):
            service.limits.users.update(["uid:1", "uid:2"])
            with contextlib.ExitStack() as channels:

                def open_burst(user):
                    caller = Caller(user, lease=service.open_lease(Caller(user)).token)
                    channels.enter_context(service.open_burst(caller, side_pb2.OpenBurst(model=model))[1])

                for _ in range(6):
                    open_burst("uid:1")
                with pytest.raises(errors.ResourceExhausted, match="7 channels to one model"):
                    open_burst("uid:1")
                open_burst("uid:2")
                assert await run(service, Caller("uid:2"), model, f32(1)) == f32(2).tobytes()

    asyncio.run(main())


def test_idle_staging_memory_gives_way_to_a_buffer():
    async def main():
        async with serving(graphs.add(1), max_memory=3 << 20) as (service, caller, model):
            await run(service, caller, model, np.zeros(1 << 18, np.float32))
            asked = pb.AllocateRequest(roles=[{"model": model, "name": "x"}], shape=[1 << 19])
            assert (await service.allocate_buffer(caller, asked)).shape == [1 << 19]

    asyncio.run(main())


def test_a_pool_released_under_a_streamed_request_is_not_named_by_an_id_of_the_daemons():
    async def main():
        async with serving(graphs.add(1)) as (service, caller, model):
            with new_ashmem(4) as fd:
                pool = await service.register_pool(caller, pb.Pool(kind="ashmem", size=4), fd)

            async def chunks():
                service.release_pool(caller, pool)
                yield bytes(4)

            asked = Description(model, [Tensor("x", None, (1,), 4)], [Tensor("y", length=4, place=Place(pool))])
            request = DescribedRequest(caller, asked, [chunks()])
            request.streamed = True
            with pytest.raises(errors.NotFound, match=r"^a pool or buffer was released\D*$"):
                async with request.answered(service.infer):
                    pass

    asyncio.run(main())


def test_a_reply_that_does_not_fit_its_request_fails_that_request_alone(monkeypatch):
    lies = [ex.Result(), *(ex.Result(outputs=[{"shape": [1 << 40], "length": length}]) for length in (4, 1 << 20))]
    settle = Pipeline._settle

    async def main():
        async with serving(graphs.add(1)) as (service, caller, model):
            for lie in map(ex.Result.SerializeToString, lies):
                with monkeypatch.context() as patch, pytest.raises(errors.Error, match="does not fit the request"):
                    patch.setattr(Pipeline, "_settle", lambda *arguments, lie=lie: settle(*arguments[:-1], lie))
                    await run(service, caller, model, f32(1))
            assert await run(service, caller, model, f32(1)) == f32(2).tobytes()
            assert service.limits.requests.used == 0

    asyncio.run(main())


def test_a_daemon_out_of_descriptors_says_so_and_its_models_go_on(start_daemon, tmp_path):
    (tmp_path / "pool").write_bytes(bytes(16))
    daemon = start_daemon("--pool-root", tmp_path)
    with Side(daemon) as side:
        model = side.grpc.prepare(graphs.add(1))
        request = pb.ExecuteRequest(model=model, inputs=[{"data": f32(1).tobytes(), "shape": [1]}])
        side.grpc.Execute(request)
        process = psutil.Process(daemon.process.pid)
        hard = process.rlimit(resource.RLIMIT_NOFILE)[1]
        process.rlimit(resource.RLIMIT_NOFILE, (3, hard))

        refusal = side.call([side.memfd(16)], register_pool=pb.Pool(kind="ashmem", size=16)).error
        assert refusal.kind == ex.Error.KIND_RESOURCE_EXHAUSTED
        with refused("RESOURCE_EXHAUSTED", "Too many open files"):
            side.grpc.RegisterPool(pb.RegisterPoolRequest(path="pool", pool={"size": 16}))
        assert side.grpc.Execute(request).outputs[0].data == f32(2).tobytes()

        for limit in range(process.num_fds() - 2, process.num_fds() + 8):  # so that each step of a load fails once
            process.rlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                side.grpc.prepare(graphs.add(2))
            except Exception as error:
                assert error.code().name == "RESOURCE_EXHAUSTED", error
        process.rlimit(resource.RLIMIT_NOFILE, (hard, hard))
        assert side.grpc.prepare(graphs.add(2)) and side.pool()[0]


def test_many_loads_at_once_end_and_no_upload_passes_for_a_served_model(start_daemon, tmp_path):
    onnx.save(graphs.add(1), tmp_path / "add.onnx")
    daemon = start_daemon("--models", tmp_path)
    eventually(lambda: daemon.get("/readyz")[0] == 200, 60)
    with triton.InferenceServerClient(daemon.tcp_target) as stock, ThreadPoolExecutor(36) as threads:
        stock.unload_model("add")
        list(threads.map(lambda _: stock.load_model("add", client_timeout=60), range(36)))

    with Client(daemon.target) as client, client.prepare(graphs.add(2), name="add"):
        assert sorted(row.name for row in client.status().models) == ["", "add"]
