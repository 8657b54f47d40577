#!/bin/sh
# The real Triton, for tests/open_inference: just the server, and the NumPy that its Python backend was built for.
set -eu
cd "$(dirname "$0")/../.."
.venv/bin/python -c 'from benchmarks.setup import install_triton as i; i("--no-deps", "nvidia-pytriton==0.7.0", "numpy<2")'
