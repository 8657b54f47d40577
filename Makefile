PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint generate testbeds conformance node-tests differential test-clients test-lowest test-fp16 test-big-endian test-vsock test-image soak bench-setup bench

demo: .venv/base
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/generate.py --check

generate: .venv/dev
	$(BIN)/python tools/generate.py
	$(BIN)/python tools/document_operations.py
	$(BIN)/python tools/document_config.py

# Tests against other people's programs and models. Installing those needs root, apt, micromamba and npm.
testbeds: .venv/dev
	for script in tools/testbeds/*.sh; do sh $$script || exit; done
	$(BIN)/pytest -q -n 2 --dist loadfile -m testbed --ignore tests/bigendian

conformance: .venv/dev
	$(BIN)/nnservice verify ../shared/cts ../shared/networks

node-tests: .venv/dev
	$(BIN)/pytest -s -m testbed tests/engines/test_node_tests.py

# Random graphs on every engine that reads ONNX, against NumPy.
differential: .venv/dev
	$(BIN)/python -m tests.differential --count 100000

# KServe's SDK and MLServer need different versions of their own dependencies, so each has a venv.
test-clients: .venv/dev
	for each in kserve==0.21.0 mlserver==1.7.0; do \
		venv=.testbeds/with-$${each%==*}; $(PYTHON) -m venv $$venv && $$venv/bin/pip install --quiet $$each -e . || exit; \
	done
	$(BIN)/pytest -q -m testbed tests/open_inference/test_other_clients.py

# The oldest releases that pyproject.toml admits, in a venv of their own.
test-lowest:
	$(PYTHON) -m venv .testbeds/lowest
	$(PYTHON) tools/lowest.py > .testbeds/lowest/constraints.txt
	.testbeds/lowest/bin/pip install --quiet --constraint .testbeds/lowest/constraints.txt --editable '.[all]' \
		psutil pytest pytest-timeout
	.testbeds/lowest/bin/pytest -q tests/client/test_run.py tests/daemon/test_protocol.py tests/ops/test_windows.py \
		tests/engines/test_litert.py tests/engines/test_openvino.py tests/numerics/test_fp16.py tests/transport

test-fp16: .venv/dev
	FP16_ALL_BLOCKS=1 $(BIN)/pytest tests/numerics/test_fp16_digests.py

test-big-endian: .venv/dev
	$(BIN)/pytest -q -m testbed tests/bigendian

test-vsock: .venv/dev
	tools/with-vsock.sh NEED_VSOCK=1 $(BIN)/pytest -q -p no:cacheprovider tests/nnhal/test_vsock.py

# Builds deploy/Dockerfile with buildah, and serves a model from it with podman. Needs root and apt.
test-image: .venv/dev
	$(BIN)/pytest -q -s tests/deploy/image.py

soak: .venv/dev
	$(BIN)/python -m tests.faults.soak
	PREPARE_CYCLES=1000 $(BIN)/pytest -q -s tests/faults/test_faults.py -k cycles
	$(BIN)/python -m tests.faults.measure

bench-setup: .venv/dev
	$(BIN)/python -m benchmarks.setup
	sh tools/testbeds/libraries.sh

bench: bench-setup
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/base
