"""MiniLM and Silero VAD, which `make bench-setup` fetches."""

from pathlib import Path

import numpy as np
import pytest

from tests.batching.support import hammer

pytestmark = pytest.mark.testbed


def fetched(name):
    path = Path(__file__).resolve().parents[2] / ".testbeds" / "models" / f"{name}.onnx"
    if not path.exists():
        pytest.skip(f"there is no {path.name}: run make bench-setup")
    return path


def sentence(random):
    ids = random.integers(1000, 30_000, (1, random.integers(4, 12)))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def sound(random):
    rate = random.choice([8000, 16_000])
    chunk, state = (random.normal(0, 0.2, shape).astype(np.float32) for shape in [(1, rate * 36 // 1000), (2, 1, 128)])
    return {"input": chunk, "state": state, "sr": rate}


@pytest.mark.parametrize(
    ("name", "request_", "options"), [("minilm", sentence, {"pad": "auto"}), ("silero_vad", sound, {})]
)
def test_batches_answer_as_single_requests_do(client, name, request_, options):
    with client.prepare(fetched(name)) as plain, client.prepare(fetched(name), max_batch=32, **options) as model:
        assert not model.warnings
        requests = [request_(np.random.default_rng(seed)) for seed in range(16)]
        answers = [plain.run(inputs) for inputs in requests]

        def check(random):
            index = random.integers(len(requests))
            for output, actual in model.run(requests[index], measure=True).items():
                np.testing.assert_allclose(actual, answers[index][output], rtol=0, atol=2e-5)
            return 1

        hammer(model, check, joined=True)


def test_dynamically_quantised_minilm_is_not_batched(client):
    with client.prepare(fetched("minilm_int8"), max_batch=32, pad="auto") as model:
        assert "quantises all rows with one scale" in model.warnings[0]
