#!/bin/sh
# Libraries that are written for ONNX Runtime, for tests/client/test_libraries.py and benchmarks/session.py.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
home="$root/.testbeds/libraries"
[ ! -d "$home" ] || exit 0
rm -rf "$home.new"

# Without their dependencies, so that they run on this project's NumPy and ONNX Runtime.
"$root/.venv/bin/python" -m pip install -q --no-deps --target "$home.new" \
    rapidocr-onnxruntime opencv-python-headless pyclipper shapely six pillow \
    piper-tts pathvalidate \
    skl2onnx scikit-learn scipy joblib threadpoolctl narwhals cloudpickle
"$root/.venv/bin/python" - "$home.new" <<'PYTHON'
import shutil, sys
from huggingface_hub import hf_hub_download

for suffix in (".onnx", ".onnx.json"):
    voice = hf_hub_download("rhasspy/piper-voices", f"en/en_US/ljspeech/medium/en_US-ljspeech-medium{suffix}")
    shutil.copy(voice, f"{sys.argv[1]}/voice{suffix}")
PYTHON
mv "$home.new" "$home"
