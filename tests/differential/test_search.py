"""The quick form of the differential search, and proof that it can find a fault."""

import pytest

from nnservice.engines.onnxruntime.workarounds import WORKAROUNDS
from tests.differential import search


@pytest.mark.parametrize(("engine", "count"), [("onnxruntime", 1500), ("reference", 500)])
def test_random_graphs_get_no_wrong_answer(engine, count):
    verdicts = {seed: search.judge(seed, engine) for seed in range(count)}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict.kind in ("wrong", "failed")} == {}
    assert sum(verdict.kind == "right" for verdict in verdicts.values()) > 0.9 * count


@pytest.mark.parametrize(
    ("workaround", "family", "cause"),
    [("two_grids", "quantized", "a rewrite"), ("sum_rounds", "integer", "the kernel of Reduce")],
)
def test_the_search_finds_a_fault_whose_workaround_is_gone(monkeypatch, workaround, family, cause):
    monkeypatch.delitem(WORKAROUNDS, workaround)
    verdicts = (search.judge(seed, "onnxruntime") for seed in range(5000) if search.family(seed) == family)
    assert next(verdict for verdict in verdicts if verdict.kind == "wrong").cause.startswith(cause)
