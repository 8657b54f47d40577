"""The same calls, by the unmodified client, on nnservice and on the real Triton."""

import contextlib
import os
import random
import subprocess
import types

import pytest
import tritonclient.grpc
import tritonclient.http

from tests.daemons import Daemon, eventually
from tests.open_inference import cases
from tests.open_inference.native_triton import NativeTriton, program
from tests.open_inference.scenarios import DIFFERENCES, SCENARIOS
from tests.open_inference.support import MODELS, refused

SEED = int(os.environ.get("TRITON_SEED", "1"))

each_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)


@pytest.fixture(scope="module")
def real_triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    for name in MODELS.keys() - {"complex", "same_BF16"}:
        model, config = MODELS[name], {"max_batch_size": 8 * (name == "batched")}
        for role in "input", "output":
            config[role] = [cases.declared_like(tensor, name == "batched") for tensor in getattr(model.graph, role)]
        cases.save(folder, name, config, {1: model})
    cases.save(folder, "undeclared", {"backend": "onnxruntime"}, {1: MODELS["add"]})
    with (
        contextlib.closing(NativeTriton(folder)) as triton,
        tritonclient.grpc.InferenceServerClient(triton.grpc) as client,
    ):
        yield types.SimpleNamespace(client=client, address=triton.grpc)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """One seeded repository, served by both."""
    folder = tmp_path_factory.mktemp("generated")
    models = cases.make_repository(folder, SEED, 24)
    with (
        contextlib.closing(NativeTriton(folder)) as triton,
        contextlib.closing(Daemon("--models", folder, "--pool-root", "/dev/shm")) as daemon,
    ):
        eventually(lambda: daemon.get("/readyz")[0] == 200 or "did not load" in daemon.log, 120)
        assert "did not load" not in daemon.log
        yield models, {"grpc": (daemon.tcp_target, triton.grpc), "http": (daemon.tcp_target, triton.http)}


@each_scenario
def test_nnservice(scenario, stock, address):
    scenario(stock, address)


@pytest.mark.testbed
@each_scenario
def test_triton(scenario, real_triton):
    scenario(real_triton.client, real_triton.address)


def expect(status):
    return contextlib.nullcontext() if status == "OK" else refused(status)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_our_side_of_a_difference(name, stock):
    call, ours, _ = DIFFERENCES[name]
    with expect(ours):
        call(stock)


@pytest.mark.testbed
@pytest.mark.parametrize("name", DIFFERENCES)
def test_tritons_side_of_a_difference(name, real_triton):
    call, _, theirs = DIFFERENCES[name]
    with expect(theirs):
        call(real_triton.client)


@pytest.mark.testbed
@pytest.mark.parametrize(("protocol", "binary"), [("grpc", True), ("http", True), ("http", False)])
def test_generated_calls_have_the_same_outcomes(generated, protocol, binary):
    (models, addresses), module, rng = generated, getattr(tritonclient, protocol), random.Random(SEED)
    calls = [cases.make_call(rng, rng.choice(models)) for _ in range(1500)]
    calls = [call for call in calls if binary or "FP16" not in call.datatype]  # Triton has no FP16 in JSON
    outcomes = []
    for address in addresses[protocol]:
        with module.InferenceServerClient(address) as client, cases.region(client, protocol) as memory:
            outcomes.append([cases.outcome(module, client, memory, call, binary) for call in calls])
    assert [(call, ours, theirs) for call, ours, theirs in zip(calls, *outcomes, strict=True) if ours != theirs] == []
    assert sum(isinstance(outcome, tuple) for outcome in outcomes[0]) > len(calls) / 2


@pytest.mark.testbed
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_generated_models_are_described_alike(generated, protocol):
    (models, addresses), form, answers = generated, {"as_json": True} if protocol == "grpc" else {}, []
    for address in addresses[protocol]:
        with getattr(tritonclient, protocol).InferenceServerClient(address) as client:
            configs = [client.get_model_config(model.name, **form) for model in models]
            answers.append([client.get_model_metadata(model.name, **form) for model in models])
            answers[-1] += [config.get("config", config) for config in configs]
    for ours, theirs in zip(*answers, strict=True):
        for field in "optimization", "instance_group":  # Triton fills in how it would run the model itself
            ours.pop(field, None), theirs.pop(field, None)
        for config in ours, theirs:
            config.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)  # it is newer than Triton 2.51
        assert ours == theirs


@pytest.mark.testbed
@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("memory", ["none", "system"])
def test_perf_analyzer(generated, protocol, memory):
    models, addresses = generated
    fitting = [m for m in models if m.max_batch_size and m.datatype != "BYTES" and -1 not in m.dims]
    for model in fitting[0], fitting[-1]:  # a model, and an ensemble
        command = [program("PERF_ANALYZER"), "-m", model.name, "-b", "2", "-i", protocol, "-u", addresses[protocol][0]]
        command += ["--shared-memory", memory, "-p", "100", "-s", "999", "--concurrency-range", "2"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 and "infer/sec" in done.stdout, done.stdout + done.stderr
