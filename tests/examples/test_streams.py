"""The examples of streams, against ONNX Runtime in this process. `make bench-setup` makes their models."""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from examples import generate, voice_activity

pytestmark = pytest.mark.testbed


def load(name):
    import onnxruntime  # after nnservice, which switches its telemetry off

    if not (path := Path(__file__).parents[2] / ".testbeds/models" / name).exists():
        pytest.skip(f"there is no {name}; run `make bench-setup`")
    return path, onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def vowels(rate):
    """A second of silence, and then two of a gliding pitch with moving resonances."""
    t = np.arange(2 * rate) / rate
    pitch, sound = 120 + 25 * np.sin(5 * t), np.zeros(2 * rate)
    for n in range(1, 25):
        resonances = (500 + 200 * np.sin(11 * t), 1500 + 500 * np.sin(7 * t), 2500)
        gain = sum(1 / (1 + ((n * pitch - each) / 80) ** 2) for each in resonances) / n
        sound += gain * np.sin(2 * np.pi * n * np.cumsum(pitch) / rate)
    return np.pad(sound * (0.6 + 0.4 * np.sin(25 * t)) / abs(sound).max() / 2, (rate, 0))


def test_voice_activity_equals_the_engine(any_client):
    (path, session), sound = load("silero_vad.onnx"), vowels(16_000)[: 90 * 512].astype(np.float32)
    state, padded, expected = np.zeros((2, 1, 128), np.float32), np.pad(sound, (64, 0)), []
    for start in range(0, len(sound), 512):
        inputs = {"input": padded[None, start : start + 576], "sr": np.array(16_000), "state": state}
        speech, state = session.run(None, inputs)
        expected.append(speech.item())
    model = any_client.prepare(path, state={"state": "stateN"})
    np.testing.assert_allclose(list(voice_activity.probabilities(model, sound)), expected, atol=1e-5)


@pytest.mark.parametrize(("rate", "channels", "width"), [(16_000, 1, 2), (44_100, 2, 3)])
def test_the_script_finds_where_a_voice_begins(daemon, tmp_path, rate, channels, width):
    samples = (vowels(rate).repeat(channels) * 2**31).astype("<i4")
    with wave.open(str(tmp_path / "a.wav"), "w") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(samples.view(np.uint8).reshape(-1, 4)[:, -width:].tobytes())
    command = [sys.executable, voice_activity.__file__, daemon.target, load("silero_vad.onnx")[0], tmp_path / "a.wav"]
    assert 0.95 < float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]) < 1.3


def test_generation_equals_reading_the_whole_text_again_at_each_token(client, tcp_client, daemon):
    (path, session), prompt = load("distilgpt2.onnx"), [464, 6193, 1909, 318]
    empty = {each.name: np.zeros((1, 12, 0, 64), np.float32) for each in session.get_inputs()[1:]}
    models = [each.prepare(path, state="auto") for each in (client, tcp_client)]
    local, remote = (list(generate.continuations(model, prompt, count=2, length=6)) for model in models)
    assert local == remote and local[0] != local[1]
    for tokens in local:
        for known in range(1, 6):
            logits = session.run(["logits"], {"input_ids": np.array([prompt + tokens[:known]]), **empty})[0]
            assert tokens[known] == logits.argmax()

    command = [sys.executable, generate.__file__, daemon.target, path, "One, two, three,"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.startswith(
        "'One, two, three, four"
    )
