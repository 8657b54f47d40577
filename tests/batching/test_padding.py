"""Requests of mixed lengths are padded only where that changes no answer."""

import numpy as np
import pytest

from nnservice import errors
from tests import graphs
from tests.batching.support import answers_as_alone, noise, weighted

TABLE = ", ".join(f"{value:.3f}" for value in np.random.default_rng(0).normal(size=200))
ATTENTION = """
    e = Gather(table, input_ids)  t = Transpose<perm = [0, 2, 1]>(e)  scores = MatMul(e, t)
    m = Cast<to = 1>(attention_mask)  row = Unsqueeze(m, second)  hidden = Sub(unit, row)  bias = Mul(hidden, lowest)
    masked = Add(scores, bias)  weights = Softmax(masked)  tokens = MatMul(weights, e)  pooled = MatMul(row, tokens)
"""


def transformer():
    return weighted(
        "int64[batch, length] input_ids, int64[batch, length] attention_mask",
        "float[batch, length, 2] tokens, float[batch, length, length] weights, float[batch, 1, 2] pooled",
        ATTENTION,
        f"float[100, 2] table = {{{TABLE}}}, int64[1] second = {{1}}, float unit = {{1}}, float lowest = {{-3e38}}",
    )


def sentence(random):
    """Some come padded already, at either end, and some have every token masked."""
    rows, length = random.integers(1, 3), random.integers(1, 40)
    mask = np.ones((rows, length), np.int64)
    mask[-1, random.choice([slice(0)] * 6 + [slice(2), slice(3, None), slice(None)])] = 0
    return [random.integers(0, 100, (rows, length)), mask], rows


@pytest.mark.parametrize("pad", ["auto", {"input_ids": 7, "attention_mask": 0}], ids=["auto", "by name"])
def test_mixed_lengths_are_padded_and_trimmed(client, pad):
    assert not answers_as_alone(client, transformer(), sentence, pad=pad)


def test_two_lengths_are_padded_independently(client):
    source = weighted("float[N, H, W] x", "float[W, N, H] y", "y = Transpose<perm = [2, 0, 1]>(x)")

    def picture(random):
        return [noise(random, 1, *random.integers(1, 30, 2))], 1

    assert not answers_as_alone(client, source, picture, pad={"x": 0})


@pytest.mark.parametrize(
    ("body", "value", "words"),
    [
        ("y = ReduceSum(x, last)", 0, ""),
        ("y = ReduceMax(x, last)", -np.inf, ""),
        ("y = ReduceMax(x, last)", 0, "changes the answer"),
        ("y = ReduceMean(x, last)", 0, "changes the answer"),
        ("y = Slice(x, last, end, last)", 0, "changes the answer"),
        ("y = Slice(x, start, end, last, two)", 0, "cannot be trimmed"),
        ("y = Slice(x, start, fifty, last)", 0, "cannot be trimmed"),
    ],
)
def test_lengths_stay_apart_where_padding_would_show(client, body, value, words):
    constants = "int64[1] last = {-1}, int64[1] start = {0}, int64[1] end = {9999}, int64[1] two = {2}"
    source = weighted("float[N, L] x", "float[N, ?] y", body, f"{constants}, int64[1] fifty = {{50}}")

    def request(random):
        return [-np.abs(noise(random, 1, random.choice([2, 5, 60])))], 1

    warnings = answers_as_alone(client, source, request, pad={"x": value})

    assert "only requests of equal length" in warnings and words in warnings if words else not warnings


@pytest.mark.parametrize(
    ("source", "pad", "words"),
    [
        (transformer(), {"input_ids": 0}, "only the inputs to pad"),
        (transformer(), {"input_ids": 0, "attention_mask": 1}, "changes the answer"),
        (transformer(), {"steps": 0}, "no batch axis"),
        (graphs.add(shape="N, M"), "auto", "input_ids"),
        (graphs.add(shape="N, 3"), {"x": 0}, "no free axis"),
    ],
    ids=range(5),
)
def test_the_warning_says_why_lengths_stay_apart(client, source, pad, words):
    with client.prepare(source, max_batch=8, pad=pad) as model:
        assert words in model.warnings[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_batch": 8, "pad": {"ids": 0}}, "no input 'ids'"),
        ({"max_batch": 8, "pad": {"input_ids": 0.5}}, "cannot be padded with 0.5"),
        ({"pad": "auto"}, "needs a max_batch"),
    ],
)
def test_senseless_padding_is_refused(client, options, words):
    with pytest.raises(errors.InvalidArgument, match=words):
        client.prepare(transformer(), **options)
