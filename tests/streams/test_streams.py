"""Streams through the client, on the socket and over TCP."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from nnservice import AsyncClient, Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, TALLY, f32

CACHE = "past_key_values.0.key"
WIDTH = 1024  # so that a cache passes from copied to bound in place at 17 tokens


def tokens(*values, rows=1):
    return np.broadcast_to(f32(*values)[:, None], (rows, len(values), WIDTH))


def test_state_begins_as_zeros_and_is_neither_sent_nor_returned(any_client):
    with any_client.prepare(graphs.tally(), state=TALLY).stream() as stream:
        assert stream.state()["total"].tolist() == [0, 0]
        answers = [stream.run({"n": 0, "x": f32(1, 10)}), stream.run([0, f32(2, 20)])]
        assert [{name: y.tolist() for name, y in each.items()} for each in answers] == [{"y": [1, 10]}, {"y": [3, 30]}]
    with pytest.raises(errors.InvalidArgument, match="closed"):
        stream.run([0, f32(0, 0)])


@pytest.mark.parametrize("size", [2, 100_000], ids=["copied", "in place"])
def test_reset_fork_and_state(any_client, client, size):
    model, ones = any_client.prepare(graphs.tally(shape="N"), state=TALLY), np.ones(size, np.float32)

    def add(stream, k):
        (value,) = set(stream.run([0, k * ones])["y"].tolist())
        return value

    initial = {"total": 100 * ones}
    stream = model.stream(initial)
    initial["total"][...] = -1
    assert add(stream, 1) == 101
    fork = stream.fork()
    assert [add(fork, 10), add(stream, 2), add(fork, 10)] == [111, 103, 121]
    elsewhere = client.prepare(graphs.tally(2, "N"), state=TALLY).stream(state := fork.state())
    state["total"][...] = -1
    assert [add(elsewhere, 1), add(fork, 1)] == [123, 122]
    stream.reset(), fork.reset({"total": 7 * ones})
    assert [add(stream, 1), add(fork, 1)] == [101, 8]

    returned = stream.run([0, ones], outputs=["next"])
    assert list(returned) == ["next"] and (returned["next"] == 102).all()
    returned["next"][...] = -1
    assert add(stream, 1) == 103


def test_a_cache_grows_by_any_amount_and_no_step_is_computed_twice(start_daemon):
    daemon, rng, steps = start_daemon(), np.random.default_rng(0), 0
    for target in daemon.target, daemon.tcp_target:
        with Client(target) as client, client.prepare(graphs.history(WIDTH), state="auto").stream() as stream:
            for _ in range(2):
                values = []
                for count in [1] * 40 + rng.choice([1, 1, 3, 150], 12).tolist() + [1500, 1]:
                    values += (new := rng.integers(0, 100, count).tolist())
                    assert (stream.run([0, tokens(*new)])["y"] == sum(values)).all()
                    steps += 1
                assert np.array_equal(stream.state()[CACHE], tokens(*values))
                stream.reset()
                assert stream.state()[CACHE].shape == (1, 0, WIDTH)
                assert daemon.status().state_bytes < 100
    assert daemon.metric("nnservice_batch_size_count") == steps


def test_an_empty_cache_takes_as_many_rows_as_the_first_step(any_client):
    with any_client.prepare(graphs.history(WIDTH), state="auto").stream() as stream:
        stream.run([0, tokens(1, 2, rows=3)])
        assert stream.run([0, tokens(4, rows=3)])["y"][:, 0].tolist() == [7, 7, 7]


def test_state_may_shrink_and_may_be_text(any_client):
    body = "after = Concat<axis = 0>(before, x) kept = Slice(after, start, end) y = Identity(after)"
    signature = "(string[T] x, int64[1] start, string[P] before) => (string[Q] y, string[R] kept)"
    model = any_client.prepare(graphs.model(signature, body, "int64[1] end = {1000}"), state={"before": "kept"})
    with model.stream({"before": ["é"]}) as stream:
        assert stream.run([[long := "x" * 200_000], [0]])["y"].tolist() == ["é", long]
        assert stream.run([["a", ""], [2]])["y"].tolist() == ["é", long, "a", ""]
        assert stream.fork().run([["b"], [0]])["y"].tolist() == ["a", "", "b"]
        assert stream.state()["before"].tolist() == ["a", ""]


@pytest.mark.parametrize("prefix", [1, 100], ids=["copied", "in place"])
def test_a_step_that_fails_changes_nothing(any_client, prefix):
    with any_client.prepare(graphs.history(WIDTH), state="auto").stream() as stream:
        stream.run([0, tokens(*[1] * prefix)])
        with pytest.raises(errors.MissedDeadline):
            stream.run([FOREVER, tokens(5)], timeout=0.05)
        with pytest.raises(errors.InvalidArgument):
            stream.run([0, tokens(5, rows=2)])
        assert stream.run([0, tokens(2)])["y"][0, 0] == prefix + 2


def test_steps_that_race_their_deadlines_count_exactly_when_they_report_success(any_client):
    rng, total = np.random.default_rng(1), 0
    with any_client.prepare(graphs.tally(), state=TALLY).stream() as stream:
        timeout, missed = 0.002, 0
        for _ in range(300):
            try:
                y = stream.run([200, f32(1, 1)], timeout=timeout * rng.uniform(0.8, 1.2))["y"]
            except errors.MissedDeadline:
                timeout, missed = timeout * 1.1, missed + 1
            else:
                timeout, total = timeout / 1.1, total + 1
                assert y[0] == total
        assert stream.state()["total"][0] == total and total and missed


def test_a_step_may_not_leave_state_that_the_next_cannot_take(any_client):
    graph = graphs.model("(float[N] x, float[2] s) => (float[N] t)", "t = Identity(x)")
    with any_client.prepare(graph, state={"s": "t"}).stream() as stream:
        assert stream.run([f32(1, 2)]) == {}
        with pytest.raises(errors.Error, match=r"output 't' has shape \[3\], so it cannot feed 's'"):
            stream.run([f32(1, 2, 3)])
        assert stream.state()["s"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("state", "text"),
    [
        ({"next": "total"}, "has no input 'next'"),
        ({"total": "z"}, "has no output 'z'"),
        ({"n": "next"}, "cannot feed input 'n'"),
        ({"total": "next", "x": "next"}, "names 'next' twice"),
        ("auto", "but the model has none"),
    ],
)
def test_wrong_pairs_are_refused_at_prepare(client, state, text):
    with pytest.raises(errors.InvalidArgument, match=text):
        client.prepare(graphs.tally(), state=state)


def test_misuse_names_its_cause(any_client):
    with pytest.raises(errors.InvalidArgument, match="has no state"):
        any_client.prepare(graphs.tally()).stream()
    model = any_client.prepare(graphs.tally(shape="N"), state=TALLY)
    for initial, text in [
        (None, r"'total' is float32\[N\], so the stream needs its `initial`"),
        ({"x": f32(1)}, "no state input 'x'"),
        ({"total": [[1]]}, r"has shape \[1, 1\]"),
        ([f32(1)], "maps state inputs"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=text):
            model.stream(initial)
    with pytest.raises(errors.InvalidArgument, match="'total' is state"):
        model.stream({"total": [1]}).run({"n": 0, "x": f32(1), "total": f32(1)})
    assert model.run({"n": 0, "x": f32(1), "total": f32(1)})["next"] == 2


def test_threads_that_share_a_stream_take_turns(any_client):
    with any_client.prepare(graphs.tally(), state=TALLY).stream() as stream, ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: stream.run([0, f32(1, 1)])["y"][0], range(200))) == list(range(1, 201))


@pytest.mark.parametrize("target", ["target", "tcp_target"])
def test_asyncio_keeps_order_and_a_cancelled_step_changes_nothing(daemon, target):
    async def main():
        async with AsyncClient(getattr(daemon, target)) as client:
            model = await client.prepare(graphs.history(WIDTH), state="auto")
            async with await model.stream() as stream:
                answers = await asyncio.gather(*(stream.run([0, tokens(k)]) for k in range(40)))
                assert [each["y"][0, 0] for each in answers] == np.cumsum(range(40)).tolist()
                kept = list(range(40))
                for pause in [0.05, *np.geomspace(1e-5, 5e-3, 30)]:
                    task = asyncio.create_task(stream.run([FOREVER if pause == 0.05 else 0, tokens(*[1] * 30)]))
                    await asyncio.sleep(pause)
                    task.cancel()
                    await asyncio.wait([task])
                    kept += [] if task.cancelled() else [1] * 30
                fork = await stream.fork()
                await stream.reset()
                assert np.array_equal((await fork.state())[CACHE], tokens(*kept))
                assert (await stream.run([0, tokens(3)]))["y"][0, 0] == 3

    asyncio.run(main())


@pytest.mark.parametrize("target", ["target", "tcp_target"])
def test_batched_streams_keep_their_own_state(daemon, target):
    graph = graphs.model("(float[B, 2] x, float[B, 2] s) => (float[B, 2] t, float[B, 2] y)", "t = Add(x, s) y = Neg(t)")

    async def count(model, k):
        async with await model.stream({"s": [[k, 0]]}) as stream:
            return [(await stream.run([[[1000, k]]]))["y"].tolist() for _ in range(5)]

    async def main():
        async with AsyncClient(getattr(daemon, target)) as client:
            model = await client.prepare(graph, state={"s": "t"}, max_batch=16)
            assert not model.warnings
            return await asyncio.gather(*(count(model, k) for k in range(64)))

    assert asyncio.run(main()) == [[[[-k - 1000 * n, -k * n]] for n in range(1, 6)] for k in range(64)]


def test_many_streams_take_no_descriptors_or_threads_and_go_with_their_client(start_daemon):
    daemon = start_daemon()
    processes, ones = [psutil.Process(), psutil.Process(daemon.process.pid)], np.ones(100_000, np.float32)
    for target in daemon.target, daemon.tcp_target:
        with Client(target) as client:
            model = client.prepare(graphs.tally(shape="N"), state=TALLY)
            (first := model.stream({"total": ones})).run([0, ones])
            before = sum(process.num_fds() + process.num_threads() for process in processes)
            streams = [first.fork() for _ in range(80)]
            assert [stream.run([0, k * ones])["y"][-1] for k, stream in enumerate(streams)] == list(range(2, 82))
            assert sum(process.num_fds() + process.num_threads() for process in processes) < before + 40
            assert daemon.status().streams == 81
            del streams[50:]
            eventually(lambda: daemon.status().streams == 51)
        eventually(lambda: not (s := daemon.status()).streams + s.state_bytes + s.pools + len(s.models), 5)


def test_streams_and_their_state_count_against_the_limits(start_daemon):
    daemon = start_daemon("--max-client-streams", 3, "--max-client-memory", "2M")
    for target in daemon.target, daemon.tcp_target:
        with Client(target) as client:
            model = client.prepare(graphs.history(WIDTH), state="auto")
            first, second, third = (model.stream() for _ in range(3))
            with pytest.raises(errors.ResourceExhausted, match="max-client-streams"):
                first.fork()
            third.close()

            def fill(stream):
                with pytest.raises(errors.ResourceExhausted, match="max-client-memory"):
                    for count in range(1000):  # noqa: B007
                        stream.run([0, tokens(1)])
                assert stream.state()[CACHE].shape[1] == count
                return count

            assert 128 < (count := fill(first)) < 256  # two halves of 4 KB a token, with room to grow
            with pytest.raises(errors.ResourceExhausted, match="max-client-memory"):
                first.fork().run([0, tokens(1)])
            first.reset()
            assert fill(second) == count


def test_a_forked_child_cannot_use_its_parents_stream(client):
    model = client.prepare(graphs.tally(), state=TALLY)
    with model.stream() as stream:
        stream.run([0, f32(1, 1)])
        if not (pid := os.fork()):
            try:
                with pytest.raises(errors.InvalidArgument, match="fork"):
                    stream.run([0, f32(1, 1)])
                stream.close()
                os._exit(int(model.stream().run([0, f32(7, 7)])["y"][0]))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        assert stream.run([0, f32(1, 1)])["y"][0] == 2
