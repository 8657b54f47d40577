"""Which requests are run together, on a simulated engine and clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from nnservice.errors import Error
from nnservice.worker.batching import Batcher
from nnservice.worker.batching.layout import ROWS, BatchLayout, TensorLayout

MS = 1_000_000
PADDED = BatchLayout((TensorLayout((ROWS, 0)), TensorLayout(())), (TensorLayout((ROWS, 0)),))


def job(length, rows=1, arrived=0, deadline=0, shared=0):
    binding = SimpleNamespace(inputs=[np.zeros((rows, length)), np.array(shared)], batch_info=None, size=0)
    return SimpleNamespace(binding=binding, length=length, rows=rows, arrived=arrived, deadline=deadline, engine_ns=MS)


def work(jobs):
    return sum(each.rows for each in jobs) * max(each.length for each in jobs)


def serve(batcher, cost, lengths, callers=40, requests=4000):
    """Callers that each come back at once. Returns the later speed against no batching, and the longest wait."""
    random = np.random.default_rng(0)
    waiting = [job(random.choice(lengths)) for _ in range(callers)]
    spent = alone = longest_wait = served = batches = 0
    while served < requests:
        picked = batcher.pick(waiting, 0)
        assert picked[0] is waiting[0] and len(picked) <= 32
        batcher.record(picked, int(cost(work(picked)) * random.uniform(1, 1.1)))
        if served > requests / 2:
            spent, alone = spent + cost(work(picked)), alone + sum(cost(each.length) for each in picked)
        served, batches, longest_wait = (
            served + len(picked),
            batches + 1,
            max(longest_wait, batches - picked[0].arrived),
        )
        taken = set(map(id, picked))
        waiting = [each for each in waiting if id(each) not in taken]
        waiting += [job(random.choice(lengths), arrived=batches) for _ in picked]
    return alone / spent, longest_wait


@pytest.mark.parametrize(
    ("cost", "lengths", "least"),
    [
        (lambda work: (20 + work) * MS, range(4, 33), 1.7),
        (lambda work: (2 + work) * MS, range(8, 129), 0.99),
        (lambda work: work * MS, range(8, 129), 0.99),
        (lambda work: work**1.2 * MS, [16], 0.97),
        (lambda work: (100 + work * (1 if work <= 8 else 30)) * MS, [1], 6.5),  # 7.5 at the best size, 3 at the largest
    ],
    ids=["short texts", "long texts", "no gain", "a loss", "a cliff"],
)
def test_batches_follow_the_measured_cost_and_no_length_starves(cost, lengths, least):
    gain, longest_wait = serve(Batcher(PADDED, 32, 0, 1), cost, lengths)
    assert gain >= least
    assert longest_wait <= 40  # batches: one for each caller that was ahead


def test_slow_first_runs_of_each_shape_do_not_keep_batches_small():
    batcher, compiled = Batcher(PADDED, 32, 0, 1), set()
    for _ in range(100):
        rows = len(picked := batcher.pick([job(1) for _ in range(32)], 0))
        batcher.record(picked, (10 + rows + 1000 * (rows not in compiled)) * MS)
        compiled.add(rows)
    assert len(batcher.pick([job(1) for _ in range(32)], 0)) > 16


def trained(delay=0, cores=1):
    batcher = Batcher(PADDED, 32, delay, cores)
    for count in [1, 2, 4, 8, 16, 32] * 5:
        picked = batcher.pick([job(1, rows=min(count, 31)), job(1, shared=1)], delay)
        batcher.record(picked, delay + (10 + count) * MS)
    return batcher


def test_a_lone_request_never_waits():
    lone = [job(1)]
    assert trained().pick(lone, 0) == lone


@pytest.mark.parametrize(("engine_ns", "size"), [(5_000, 0), (100_000, 1 << 20)], ids=["tiny", "mostly copying"])
def test_runs_that_cost_less_than_joining_them_are_left_alone(engine_ns, size):
    batcher, lone, waiting = trained(), job(1), [job(1) for _ in range(32)]
    lone.engine_ns, lone.binding.size = engine_ns, size
    batcher.record([lone], 0)
    assert batcher.pick(waiting, 0) == waiting[:1]

    for _ in range(3):
        batcher.record([job(1)], 0)
    assert len(batcher.pick(waiting, 0)) > 1


def test_a_batch_is_no_larger_than_a_deadline_allows():
    def size(deadline):
        return len(trained().pick([job(1), job(1, deadline=deadline), *(job(1) for _ in range(40))], 0))

    assert size(0) == size(1000 * MS) > 16
    assert 1 < size(30 * MS) < 20
    assert size(5 * MS) == 1


def test_work_is_shared_among_the_cores():
    assert len(trained(cores=4).pick([job(1) for _ in range(32)], 0)) == 8


def test_a_delay_ends_when_it_is_over_the_batch_is_full_or_a_deadline_nears():
    batcher, few = trained(delay=100 * MS), [job(1), job(1, arrived=MS)]
    assert batcher.pick(few, 2 * MS) == 100 * MS
    assert batcher.pick(few, 100 * MS) == few
    assert len(batcher.pick([job(1) for _ in range(33)], 0)) == 32
    assert batcher.pick([job(1, deadline=60 * MS)], 0) == 30 * MS


def test_one_caller_cannot_change_a_shared_input_under_the_others():
    batcher, jobs = Batcher(PADDED, 32, 0, 1), [job(1), job(1)]
    assert len(batcher.pick(jobs, 0)) == 2

    def execute(inputs):
        jobs[0].binding.inputs[1][...] = 5
        return [inputs[0] + inputs[1]]

    assert batcher.run(jobs, execute)[1][0] == 0
    with pytest.raises(Error, match="changed"):
        batcher.run(jobs, execute)
