#!/bin/sh
# KServe's own client, for tests/open_inference. It has a venv to itself, since it pins protobuf and NumPy.
set -eu
cd "$(dirname "$0")/../.."
.venv/bin/python -m venv .testbeds/kserve
.testbeds/kserve/bin/pip install -q "kserve==0.21.0"
