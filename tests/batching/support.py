"""Models that are worth batching however small they are, and callers that make batches form."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests import graphs

CALLERS = 8
STEPS = np.array(1000)


def weighted(inputs, outputs, body, constants=""):
    """The model, with a last input `steps` that makes each run take about as many µs, whatever its rows."""
    step = "step (int64 turn, bool more, int64 got) => (bool still, int64 kept) "
    step += "{ still = Identity(more) kept = Identity(got) }"
    return graphs.model(
        f"({inputs}, int64 steps) => ({outputs}, int64 spent)",
        f"{body} spent = Loop(steps, yes, steps) <body = {step}>",
        ", ".join(filter(None, ["bool yes = {1}", constants])),
    )


def hammer(model, check, joined, each=6):
    """Have concurrent callers call `check(random)`, which makes one measured run and returns its number of rows.

    If `joined`, go on until a fair number of them have been part of a larger batch. Otherwise none may be.
    """
    batched, failed, end = [], threading.Event(), time.monotonic() + 120

    def call(seed):
        random, done = np.random.default_rng(seed), 0
        try:
            while not failed.is_set() and (done < each or (joined and len(batched) < 3 * CALLERS)):
                assert time.monotonic() < end, "no batches formed"
                rows = check(random)
                if rows and model.timing.batch_rows > rows:
                    batched.append(seed)
                done += 1
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(call, range(CALLERS)))
    assert bool(batched) == joined


def answers_as_alone(client, source, request, joined=True, **options):
    """Check a batching model against the same one without `max_batch`, and return its warnings.

    `request(random)` gives inputs, less `steps`, and their number of rows.
    """
    with client.prepare(source) as plain, client.prepare(source, max_batch=16, **options) as model:

        def check(random):
            inputs, rows = request(random)
            expected = plain.run([*inputs, np.array(0)])
            for name, actual in model.run([*inputs, STEPS], measure=True).items():
                if name != "spent":
                    assert actual.shape == expected[name].shape
                    if actual.dtype.kind == "f":
                        scale = np.abs(expected[name]).max(initial=0)
                        np.testing.assert_allclose(actual, expected[name], rtol=0, atol=1e-5 * scale)
                    else:
                        np.testing.assert_array_equal(actual, expected[name])
            return rows

        hammer(model, check, joined)
        return " ".join(model.warnings)


def noise(random, *shape):
    """Now and then a caller's values are far larger than its neighbours'."""
    return (random.normal(size=shape) * random.choice([1, 1, 1000])).astype(np.float32)
