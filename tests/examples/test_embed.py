"""MiniLM through the daemon, against ONNX Runtime in this process."""

import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from examples import embed
from nnservice import Client

pytestmark = pytest.mark.testbed

SENTENCES = ["A cat sleeps on the sofa.", "A kitten is napping on the couch all afternoon.", "Interest rates rose."]


@pytest.fixture(scope="module")
def path():
    return hf_hub_download(embed.REPOSITORY, "onnx/model.onnx")


@pytest.fixture(scope="module")
def held(daemon, path):
    """So that it is loaded once for all of these tests."""
    with Client(daemon.target) as client:
        yield client.prepare(path)


@pytest.fixture(scope="module")
def in_process(path):
    import onnxruntime  # after nnservice, which switches its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


@pytest.fixture(scope="module")
def cases(in_process):
    """Pairs of inputs of one shape, each with its expected states."""
    rng = np.random.default_rng(0)

    def case(batch, length):
        mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int64)
        ids, types = (rng.integers(0, high, (batch, length)) * mask for high in (30522, 2))
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return inputs, in_process(inputs)

    shapes = [(1, 1), (1, 512), (64, 3), *rng.integers(1, (7, 49), (21, 2)).tolist()]
    return [(case(*shape), case(*shape)) for shape in shapes]


def test_run_and_bind_equal_onnx_runtime_exactly_for_any_batch_and_length(held, any_client, path, cases):
    model = any_client.prepare(path)
    for (first, expected_first), (second, expected_second) in cases:
        np.testing.assert_array_equal(model.run(first)["last_hidden_state"], expected_first, strict=True)
        with model.bind(first) as execution:
            for name, values in second.items():
                execution.inputs[name][...] = values
            execution.run()
            np.testing.assert_array_equal(execution.outputs["last_hidden_state"], expected_second, strict=True)


def test_an_embedding_is_the_unit_mean_of_a_sentences_own_tokens(held, in_process):
    means = np.array([in_process(embed.tokenize([sentence]))[0].mean(axis=0) for sentence in SENTENCES])

    np.testing.assert_allclose(embed.embed(held, SENTENCES), means / np.linalg.norm(means, axis=1)[:, None], atol=1e-6)


def test_the_script_finds_the_sentence_with_the_same_meaning(held, daemon):
    command = [sys.executable, embed.__file__, daemon.target, *SENTENCES]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    same, alike, unrelated = (float(line.split()[0]) for line in lines)

    assert same == 1
    assert alike > 0.5
    assert unrelated < 0.2
