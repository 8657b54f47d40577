#!/bin/sh
# PyTorch, whose NNAPI backend tests/ndk runs. It has an environment of its own, since nothing else here needs it.
set -eu
cd "$(dirname "$0")/../.."
if ! .testbeds/torch/bin/python -c 'import torch' 2>/dev/null; then
    .venv/bin/python -m venv .testbeds/torch
    .testbeds/torch/bin/pip install --quiet --no-compile torch==2.13.0
fi
