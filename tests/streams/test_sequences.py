"""Triton's sequences by the unmodified client. What the `server` fixture serves is checked on the real Triton too."""

import contextlib
import queue
import random
import time

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import graphs
from tests.daemons import Daemon, eventually
from tests.graphs import f32
from tests.open_inference.cases import declared, save
from tests.open_inference.native_triton import NativeTriton
from tests.open_inference.support import refused

SUM = graphs.model("(float[B, 2] x, float[B, 2] s) => (float[B, 2] t, float[B, 2] y)", "t = Add(x, s) y = Identity(t)")
LIST = graphs.model(
    "(float[B, T] x, float[B, P] s) => (float[B, Q] t, float[B, Q] y)", "t = Concat<axis = 1>(s, x) y = Identity(t)"
)
FLAGS = graphs.model(
    "(float[B, 2] x, int32[B, 1] start, float[B, 1] end, bool[B, 1] ready, uint64[B, 1] id) => (float[B, 6] y)",
    "a = Cast<to = 1>(start) b = Cast<to = 1>(ready) c = Cast<to = 1>(id) y = Concat<axis = 1>(x, a, end, b, c)",
)
NAMED = graphs.model("(float[B, 2] x, string[B, 1] id) => (string[B, 1] y)", "y = Identity(id)")


def config(dims=2, out=None, idle=60.0, initial=None, controls=(), state=True, y="FP32"):
    batching = {"max_sequence_idle_microseconds": round(idle * 1e6), "oldest": {"max_candidate_sequences": 64}}
    batching["control_input"] = [{"name": name, "control": [control]} for name, control in controls]
    if state:
        first = {"data_type": "TYPE_FP32", "name": "first", **(initial or {"dims": [2], "zero_data": True})}
        batching["state"] = [
            {"input_name": "s", "output_name": "t", "data_type": "TYPE_FP32", "dims": [dims], "initial_state": [first]}
        ]
    tensors = {"input": [declared("x", "FP32", [dims])], "output": [declared("y", y, [out or dims])]}
    return {"backend": "onnxruntime", "max_batch_size": 4, "sequence_batching": batching, **tensors}


def make_repository(folder):
    save(folder, "sum", config(), {1: SUM})
    warm = {"name": "w", "batch_size": 1, "inputs": {"x": {"data_type": "TYPE_FP32", "dims": [2], "zero_data": True}}}
    save(folder, "brief", config(idle=0.3), {1: SUM})
    save(folder, "warmed", config() | {"model_warmup": [warm]}, {1: SUM})
    for name, extent in ("list", 1), ("longer", 2):
        save(folder, name, config(-1, initial={"dims": [extent], "data_file": "first"}), {1: LIST})
        (folder / name / "initial_state").mkdir()
        (folder / name / "initial_state/first").write_bytes(f32(7, 8).tobytes())
    shown = config(-1, initial={"dims": [1], "zero_data": True})
    save(folder, "shown", shown | {"output": [*shown["output"], declared("t", "FP32", [-1])]}, {1: LIST})
    controls = {
        "start": {"kind": "CONTROL_SEQUENCE_START", "int32_false_true": [2, 3]},
        "end": {"kind": "CONTROL_SEQUENCE_END", "fp32_false_true": [0.5, 1.5]},
        "ready": {"kind": "CONTROL_SEQUENCE_READY", "bool_false_true": [False, True]},
        "id": {"kind": "CONTROL_SEQUENCE_CORRID", "data_type": "TYPE_UINT64"},
    }
    save(folder, "flags", config(out=6, controls=controls.items(), state=False), {1: FLAGS})
    named = [("id", controls["id"] | {"data_type": "TYPE_STRING"})]
    save(folder, "named", config(out=1, controls=named, state=False, y="BYTES"), {1: NAMED})
    plain = {key: value for key, value in config().items() if key != "sequence_batching"}
    save(folder, "plain", plain, {1: graphs.add(1, "B, 2")})
    steps = [
        {"model_name": name, "model_version": -1, "input_map": {"x": given}, "output_map": {"y": made}}
        for name, given, made in (("plain", "x", "more"), ("sum", "more", "y"))
    ]
    save(
        folder,
        "both",
        plain | {"backend": "", "platform": "ensemble", "ensemble_scheduling": {"step": steps}},
        {1: None},
    )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    make_repository(folder := tmp_path_factory.mktemp("sequences"))
    return folder


@pytest.fixture(scope="module")
def ours(repository):
    with contextlib.closing(Daemon("--models", repository)) as daemon:
        eventually(lambda: daemon.get("/readyz")[0] == 200 or "did not load" in daemon.log, 120)
        assert "did not load" not in daemon.log
        yield {"grpc": daemon.tcp_target, "http": daemon.tcp_target}


@pytest.fixture(scope="module")
def theirs(repository):
    with contextlib.closing(NativeTriton(repository)) as triton:
        yield {"grpc": triton.grpc, "http": triton.http}


@pytest.fixture(params=["ours", pytest.param("theirs", marks=pytest.mark.testbed)])
def server(request):
    return request.getfixturevalue(request.param)


def given(module, x):
    array = np.atleast_2d(np.asarray(x, np.float32))
    return [module.InferInput("x", array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)]


@contextlib.contextmanager
def stepper(address, protocol="grpc"):
    module = getattr(tritonclient, protocol)

    def step(model, id_, x, flags="", output="y"):
        sequence = {"sequence_id": id_, "sequence_start": "start" in flags, "sequence_end": "end" in flags}
        return client.infer(model, given(module, x), **sequence).as_numpy(output)[0].tolist()

    with module.InferenceServerClient(address) as client:
        yield step


@pytest.fixture
def step(server):
    with stepper(server["grpc"]) as step:
        yield step


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_each_sequence_has_its_own_state_from_start_to_end(server, protocol):
    with stepper(server[protocol], protocol) as step:
        assert [step("sum", id_, [k, 0], "start")[0] for id_, k in ((1, 1), ("1", 10), (1 << 62, 100))] == [1, 10, 100]
        assert [step("sum", id_, [1, 0], "end")[0] for id_ in (1, "1", 1 << 62)] == [2, 11, 101]
        with pytest.raises(InferenceServerException, match="must specify the START flag"):
            step("sum", 1, [1, 0])
        assert [step("sum", 1, [5, 0], flags)[0] for flags in ("start", "", "start", "start end")] == [5, 10, 5, 5]


def test_wrong_requests_are_refused_and_leave_the_state(step):
    assert step("sum", 2, [1, 1], "start") == [1, 1]
    for id_, x, flags in (0, [1, 1], ""), (2, [[1, 1], [1, 1]], ""), (2, [1, 1, 1], "start"), (2, [1], "end"):
        with refused("INVALID_ARGUMENT"):
            step("sum", id_, x, flags)
    assert step("sum", 2, [1, 1], "end") == [2, 2]
    assert step("plain", 2, [1, 1]) == [2, 2]  # a model without sequences ignores the id


def test_state_may_come_from_a_file_grow_and_be_an_output(step):
    many = list(range(40_000))
    assert [step("list", 3, x, flags) for x, flags in (([1], "start"), (many, ""), ([2], ""), ([3], "end"))] == [
        [7, 1, *tail] for tail in ([], many, [*many, 2], [*many, 2, 3])
    ]
    assert [step("shown", 3, x, flags, "t") for x, flags in ((many, "start"), ([2], "end"))] == [
        [0, *many],
        [0, *many, 2],
    ]


def test_control_inputs_tell_the_model_of_the_sequence(step):
    assert [step("flags", 77, [0, 0], flags)[2:] for flags in ("start", "", "end", "start end")] == [
        [start, end, 1, 77] for start, end in ((3, 0.5), (2, 0.5), (2, 1.5), (3, 1.5))
    ]


def test_what_triton_2_51_gets_wrong(ours):
    """It cuts a free extent of an initial state to 1, fails on an id of text, and reads one as if it were a number."""
    with stepper(ours["grpc"]) as step:
        assert step("longer", 5, [1], "start end") == [7, 8, 1]
        assert [step("named", name, [0, 0], "start end") for name in ("a", "longer")] == [[b"a"], [b"longer"]]
        for model, id_ in ("flags", "text"), ("named", 5):
            with refused("INVALID_ARGUMENT", "but the model takes it as"):
                step(model, id_, [0, 0], "start")


def test_an_idle_sequence_ends(step):
    step("brief", 4, [1, 1], "start")
    time.sleep(1)
    with refused("INVALID_ARGUMENT", "START flag"):
        step("brief", 4, [1, 1])


@pytest.mark.parametrize(("model", "extra"), [("sum", 0), ("both", 1)])
def test_requests_that_overlap_on_a_stream_apply_in_order(ours, model, extra):
    """Even through an ensemble whose first step has no sequences, where Triton lets them pass each other."""
    answers, module = queue.SimpleQueue(), tritonclient.grpc
    with module.InferenceServerClient(ours["grpc"]) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for n in range(50):
            for id_ in 11, 12, 13:
                sequence = {"sequence_id": id_, "sequence_start": n == 0, "sequence_end": n == 49}
                client.async_stream_infer(model, given(module, [n, id_]), request_id=f"{n} {id_}", **sequence)
        for _ in range(150):
            answer = answers.get(timeout=60)
            assert not isinstance(answer, Exception), str(answer)
            n, id_ = map(int, answer.get_response().id.split())
            assert answer.as_numpy("y").tolist() == [[(n + 1) * (n / 2 + extra), (n + 1) * (id_ + extra)]]


@pytest.mark.testbed
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_generated_sequences_have_the_same_outcomes(ours, theirs, protocol):
    rng, outcomes = random.Random(1), ([], [])
    ids = [f"{protocol} {n}" for n in range(3)] + [100 + len(protocol), 200 + len(protocol), 0]
    calls = [
        (
            rng.choice(["sum", "list", "shown", "flags", "both"]),
            rng.choice(ids),
            [rng.randrange(9) for _ in range(rng.choice([2] * 9 + [3]))],
            rng.choice(["start", "start", "", "", "", "", "", "end", "start end"]),
        )
        for _ in range(1000)
    ]
    calls = [call for call in calls if call[0] != "flags" or isinstance(call[1], int)]
    for server, results in zip((ours, theirs), outcomes, strict=True):
        with stepper(server[protocol], protocol) as step:
            for call in calls:
                try:
                    results.append(step(*call))
                except InferenceServerException as error:
                    results.append(error.status())
    assert [(call, a, b) for call, a, b in zip(calls, *outcomes, strict=True) if a != b] == []
    assert sum(isinstance(outcome, list) for outcome in outcomes[0]) > len(calls) / 3


def test_a_model_with_the_state_setting_has_sequences_that_stay_on_their_version(folder):
    def version(k):
        return graphs.model("(float[1, 2] x, float[1, 2] s) => (float[1, 2] t, float[1, 2] y)", "t = Add(x, s) y = Mul(t, k)", f"float k = {{{k}}}").SerializeToString()  # fmt: skip  # noqa: E501

    folder.write("sum.onnx", version(1))
    folder.write("sum.toml", 'state = {s = "t"}')
    daemon = folder.serve("--max-client-streams", 3)
    with stepper(daemon.tcp_target) as step:
        assert step("sum", 1, [1, 1], "start") == [1, 1]
        folder.write("sum.onnx", version(10))
        eventually(lambda: step("sum", 2, [1, 1], "start") == [10, 10])
        assert [step("sum", id_, [1, 1]) for id_ in (1, 2)] == [[2, 2], [20, 20]]
        step("sum", 3, [1, 1], "start")
        with refused("RESOURCE_EXHAUSTED", "max-client-streams"):
            step("sum", 4, [1, 1], "start")
        for id_ in 1, 2, 3:
            step("sum", id_, [1, 1], "end")
    eventually(lambda: (s := daemon.status()).streams + s.state_bytes == 0 and len(s.models) == 1)


def test_a_config_that_does_not_fit_its_model_fails_the_load(folder):
    wrong = {
        "dims": (config(initial={"dims": [3], "zero_data": True}), SUM, "initial_state of state 's'"),
        "file": (config(initial={"dims": [2], "data_file": "short"}), SUM, "'short', has 4 bytes"),
        "pair": (config(), graphs.add(1, "B, 2"), "no input 's'"),
        "kind": (
            config(controls=[("id", {"int32_false_true": [0, 1]})], state=False, out=1, y="BYTES"),
            NAMED,
            "one int32",
        ),
    }
    for name, (settings, model, _) in wrong.items():
        save(folder.path, name, settings, {1: model})
    folder.write("file/initial_state/short", bytes(4))
    folder.serve()
    for name, (_, _, text) in wrong.items():
        assert text in folder.fault(name)
