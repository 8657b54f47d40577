"""Programs that are written for ONNX Runtime: `libraries.py PROGRAM onnxruntime|nnservice`.

It prints the program's result as JSON. Then, for each line of its input, it runs it again and prints the seconds.
"""

import json
import os
import sys
import time
from pathlib import Path

HOME = Path(__file__).resolve().parents[2] / ".testbeds" / "libraries"
sys.path.append(str(HOME))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402


def rapidocr():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (640, 200), "white")
    ImageDraw.Draw(page).text((20, 20), "Invoice 2041\nTotal 318.50", "black", ImageFont.load_default(48), spacing=30)
    reader, pixels = RapidOCR(), np.asarray(page)
    return lambda: [[text, score] for _, text, score in reader(pixels)[0]]


def piper():
    from piper import PiperVoice, SynthesisConfig

    voice, steady = PiperVoice.load(HOME / "voice.onnx"), SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: next(iter(voice.synthesize("The train leaves at nine.", steady))).audio_float_array


def skl2onnx():
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = load_digits(return_X_y=True)
    x = x.astype(np.float32)
    pipeline = make_pipeline(StandardScaler(), RandomForestClassifier(random_state=0)).fit(x[::2], y[::2])
    session = onnxruntime.InferenceSession(to_onnx(pipeline, x[:1]).SerializeToString())
    return lambda: session.run(None, {session.get_inputs()[0].name: x[1::2]})


if __name__ == "__main__":
    if sys.argv[2] == "nnservice":
        import nnservice

        onnxruntime.InferenceSession = nnservice.InferenceSession

    program = {"rapidocr": rapidocr, "piper": piper, "skl2onnx": skl2onnx}[sys.argv[1]]()
    print(json.dumps(program(), default=lambda array: array.tolist()), flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        program()
        print(time.perf_counter() - start, flush=True)
