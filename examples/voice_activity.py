"""Print when there is speech in a WAV file, by Silero VAD in a stream."""

import argparse
import wave

import numpy as np

from nnservice import Client

RATE, CHUNK, CONTEXT = 16_000, 512, 64  # the model sees each chunk after the end of the one before
BEGINS, ENDS = 0.5, 0.35


def read(path):
    """One channel at the model's rate, from -1 to 1. Linear interpolation is enough to find speech."""
    with wave.open(path) as file:
        width, rate, data = file.getsampwidth(), file.getframerate(), file.readframes(file.getnframes())
        top = np.frombuffer(data, np.uint8).reshape(-1, file.getnchannels(), width)[..., -2:].copy()
    sound = (top[..., 0] / 128 - 1 if width == 1 else top.view("<i2")[..., 0] / 32768).mean(axis=1)
    return np.interp(np.arange(0, len(sound), rate / RATE), np.arange(len(sound)), sound).astype(np.float32)


def probabilities(model, sound):
    """Of speech, in each chunk."""
    padded = np.pad(sound, (CONTEXT, -len(sound) % CHUNK))
    with model.stream({"state": np.zeros((2, 1, 128))}) as stream:
        for start in range(0, len(sound), CHUNK):
            yield stream.run({"input": padded[None, start : start + CONTEXT + CHUNK], "sr": RATE})["output"].item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="unix:PATH or HOST:PORT")
    parser.add_argument("model", help="silero_vad.onnx")
    parser.add_argument("sound", help="a WAV file of integer samples")
    args, began = parser.parse_args(), None
    with Client(args.target) as client:
        model = client.prepare(args.model, state={"state": "stateN"})
        for index, speech in enumerate([*probabilities(model, read(args.sound)), 0]):
            now = index * CHUNK / RATE
            if began is None and speech >= BEGINS:
                began = now
            elif began is not None and speech < ENDS:
                print(f"{began:.2f} {now:.2f}")
                began = None


if __name__ == "__main__":
    main()
