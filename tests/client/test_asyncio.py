"""The asyncio client."""

import asyncio

import numpy as np
import pytest

from nnservice import AsyncClient, errors
from tests import graphs
from tests.graphs import FOREVER, f32


@pytest.fixture(params=["target", "tcp_target"], ids=["socket", "tcp"])
def with_client(request, daemon):
    async def run(scenario):
        async with AsyncClient(getattr(daemon, request.param)) as client:
            await scenario(client)

    return lambda scenario: asyncio.run(run(scenario))


def test_many_tasks_share_one_model(with_client):
    async def scenario(client):
        model = await client.prepare(graphs.add())

        async def work(task):
            for step in range(30):
                assert (await model.run({"x": f32(task, step)}))["y"].tolist() == [task + 1, step + 1]

        await asyncio.gather(*map(work, range(10)))
        with pytest.raises(errors.InvalidArgument, match="no input 'z'"):
            await model.run({"z": 1})
        assert model.inputs[0].name == "x"

    with_client(scenario)


def test_executions_fences_and_buffers_are_awaited(with_client):
    async def scenario(client):
        model = await client.prepare(graphs.add(shape="1"))
        async with await model.bind([f32(0)]) as execution:
            for x in range(3):
                execution.inputs["x"][...] = x
                await execution.run()
                assert execution.outputs["y"] == x + 1
            execution.inputs["x"][...] = 8
            await (await execution.start()).wait()
            assert execution.outputs["y"] == 9
        source, target = [await client.allocate(inputs=[(model, "x")], outputs=[(model, "y")]) for _ in range(2)]
        await source.write([4])
        await model.run([source], outputs=[target])
        assert await target.read() == 5
        y = (await client.create_pool(4)).tensor(0, [1], np.float32)
        assert (await model.execute([target], [y])).shapes == {"y": (1,)}
        assert y.array == 6

    with_client(scenario)


def test_the_loop_runs_during_an_execution_and_a_cancelled_task_stops_it(with_client):
    async def scenario(client):
        model = await client.prepare(graphs.count(2))
        execution = await model.bind([FOREVER, f32(0)])
        for _ in range(3):
            assert (await model.run([1, f32(0)]))["y"] == 2
            for endless in (model.run([FOREVER, f32(0)]), execution.run()):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(endless, 0.05)
        execution.inputs["n"][...] = 4
        await execution.run()
        assert execution.outputs["y"] == 8

    with_client(scenario)
