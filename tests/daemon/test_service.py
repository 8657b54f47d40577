"""The InferenceService and real workers, called directly with no transport. Some of these also run on s390x."""

import asyncio
import contextlib
import functools
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from nnservice import errors
from nnservice.channel import packets, worker_stats
from nnservice.daemon.caller import Caller
from nnservice.daemon.request import DescribedRequest, Description, Place, Tensor
from nnservice.daemon.service import InferenceService
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.process import Identity, Worker
from nnservice.memory.pool import new_ashmem
from nnservice.model import Activation, Builder, Op
from nnservice.numerics.elements import ElementType
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import side_pb2, worker_pb2

ANYONE = Caller()
ENGINE = "" if sys.byteorder == "little" else "reference"


def with_service(test):
    @functools.wraps(test)
    def run(*args, **options):
        async def main():
            service = InferenceService(Settings(engine=ENGINE))
            try:
                await test(*args, service=service, **options)
            finally:
                await service.close()

        asyncio.run(main())

    del run.__wrapped__  # or pytest would look for a fixture named `service`
    return run


async def prepare_adder(service, k, caller=ANYONE):
    """y = x + k, for a vector of any length."""
    builder = Builder()
    model = builder.build(y=builder.op(Op.ADD, builder.input("x", (0,)), np.float32([k]), Activation.NONE))

    async def pieces():
        for name, chunks in model.to_files().items():
            yield pb.PrepareRequest(file=name, data=b"".join(chunks))

    return (await service.prepare(caller, pieces())).id


async def infer(service, model, values, dtype="<f4", element=None):
    data = np.array(values, dtype).tobytes()
    description = Description(model, [Tensor("x", element, (len(values),), len(data))])
    async with DescribedRequest(ANYONE, description, [data]).answered(service.infer) as layout:
        return np.frombuffer(layout.outputs[0], "<f4").tolist()


def worker_of(service, model):
    return service.find_model(ANYONE, model).current


@with_service
async def test_inline_tensors_are_little_endian_and_are_converted(service):
    model = await prepare_adder(service, 0.5)

    assert await infer(service, model, [1, -2, 300]) == [1.5, -1.5, 300.5]
    assert await infer(service, model, [1, -2], "<f2", ElementType.FLOAT16) == [1.5, -1.5]


@with_service
async def test_a_pool_is_read_and_written_in_its_own_byte_order(service):
    caller = ANYONE._replace(lease=service.open_lease(ANYONE).token)
    model = await prepare_adder(service, 1, caller)
    for order, dtype in ((pb.BYTE_ORDER_LITTLE, "<f4"), (pb.BYTE_ORDER_BIG, ">f4"), (None, "=f4")):
        with new_ashmem(16) as fd:
            os.pwrite(fd, np.array([2, 40], dtype).tobytes(), 0)
            pool = await service.register_pool(caller, pb.Pool(kind="ashmem", size=16, byte_order=order), fd)
            tensors = [Tensor("x", None, (2,), 8, Place(pool))], [Tensor("y", length=8, place=Place(pool, 8))]
            async with DescribedRequest(caller, Description(model, *tensors), []).answered(service.infer):
                assert np.frombuffer(os.pread(fd, 16, 0), dtype).tolist() == [2, 40, 3, 41]


@with_service
async def test_concurrent_requests_get_their_own_answers_through_kills_and_cancellations(service):
    model, rng = await prepare_adder(service, 1), random.Random(1)
    await infer(service, model, [0])

    async def check(seed):
        values = [seed + step for step in range(1 + seed % 3)]
        assert await infer(service, model, values) == [value + 1 for value in values]

    for _ in range(3):
        tasks = [asyncio.create_task(check(rng.randrange(10_000))) for _ in range(40)]
        for _ in range(rng.randrange(1, 4)):
            await asyncio.sleep(0)
        os.kill(worker_of(service, model).pid, signal.SIGKILL)
        for task in tasks[::5]:
            task.cancel()
        await asyncio.gather(*(task for index, task in enumerate(tasks) if index % 5))

    while service.limits.requests.used:  # the cancelled ones end when the worker has answered them
        await asyncio.sleep(0.01)


@with_service
async def test_a_repeated_request_finds_its_plan_and_the_cache_stays_bounded(service):
    model = await prepare_adder(service, 1)
    for value in range(20):
        assert await infer(service, model, [value]) == [value + 1]
    assert service.plans.misses == 1

    for length in range(250_000, 250_100):  # 2 MB each
        await infer(service, model, np.zeros(length))
    assert len(service.plans) < 70
    assert service.limits.memory.used < 200 << 20


@with_service
async def test_a_request_is_checked_before_anything_is_allocated_for_it(service):
    model = await prepare_adder(service, 1)
    before = service.limits.memory.used
    request = DescribedRequest(ANYONE, Description(model, [Tensor("x", None, (64 << 20,), 4)]), [bytes(4)])

    with pytest.raises(errors.InvalidArgument, match="has 4 bytes, but float32"):
        async with request.answered(service.infer):
            pass

    assert service.limits.memory.used == before


@with_service
async def test_a_worker_is_lent_only_the_pools_of_clients_that_have_a_channel_to_it(service):
    lease = service.open_lease(ANYONE)
    caller = ANYONE._replace(lease=lease.token)
    used, other = await prepare_adder(service, 1), await prepare_adder(service, 2)
    with new_ashmem(16) as fd:
        pool = await service.register_pool(caller, pb.Pool(kind="ashmem", size=16), fd)
    with service.open_burst(caller, side_pb2.OpenBurst(model=used))[1] as channel:
        channel.setblocking(False)
        await asyncio.get_running_loop().sock_recv(channel, packets.MAX_PACKET)

        def descriptors_lent_to(model):
            worker, sent = worker_of(service, model), []
            worker.send = lambda command, fds=(): sent.extend(fds)
            service.lend_pool(worker, worker_pb2.PoolKey(lease=lease.key, pool=pool))
            del worker.send
            return len(sent)

        assert (descriptors_lent_to(used), descriptors_lent_to(other)) == (1, 0)


@with_service
async def test_nonsense_in_a_workers_counters_harms_nothing_else(service):
    model, other = await prepare_adder(service, 1), await prepare_adder(service, 2)
    worker = worker_of(service, model)
    for seed in range(5):
        worker.words[:] = np.random.default_rng(seed).integers(-(1 << 63), 1 << 63, len(worker.words))
        worker.examine(service.settings, crowded=False)
        assert len(service.status(ANYONE).models) == 2
        assert all(block.min() >= 0 for block in service.supervisor.counters().values())

    assert await infer(service, other, [1]) == [3]


def unsealed():
    return [os.memfd_create("unsealed")]


@with_service
async def test_a_report_that_a_worker_may_not_make_kills_it(service):
    """The worker here is a process that sleeps, and the test speaks in its name."""

    for report, fds in [
        (worker_pb2.Report(loaded=True), []),
        (worker_pb2.Report(loaded=True), unsealed()),
        (worker_pb2.Report(exported={"files": ["unasked"]}), unsealed()),
        (b"\xff\xff", []),
    ]:
        ours, theirs = packets.pair()
        with subprocess.Popen(["sleep", "60"]) as process, contextlib.closing(theirs):
            Worker(process.pid, ours, np.zeros(worker_stats.SIZE // 8, np.int64), Identity("x"), service)
            packets.send(theirs, report, fds)
            packets.close_all(fds)
            assert await asyncio.to_thread(process.wait, 20) == -signal.SIGKILL
        await asyncio.sleep(0.01)
