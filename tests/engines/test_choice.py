"""Choosing an engine, a device and a precision, by name or by trial."""

import io
import time

import numpy as np
import pytest

from nnservice import errors
from nnservice.engines import Options, catalogue, open_compiled
from nnservice.engines.auto import open_fastest
from nnservice.memory.sealed import SAMPLES
from tests.engines.models import files_of, floats, load, parse, tflite_add

ADD_TEN = parse("(float[N] x) => (float[N] y) { y = Add(x, ten) }", ten=floats(10))


def npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return {SAMPLES: stream.getvalue()}


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        (ADD_TEN, {"engine": "tensorflow"}, errors.InvalidArgument, "choose from onnxruntime"),
        (ADD_TEN, {"precision": "int3"}, errors.InvalidArgument, "bf16"),
        (ADD_TEN, {"engine": "litert"}, errors.Unsupported, "does not read ONNX"),
        (ADD_TEN, {"engine": "onnxruntime", "precision": "bf16"}, errors.Unsupported, "openvino has"),
        (ADD_TEN, {"device": "tpu"}, errors.Unsupported, "no device 'tpu'"),
        (ADD_TEN, {"device": "azure"}, errors.Unsupported, "no device"),
        (ADD_TEN, {"engine": "auto", "device": "tpu"}, errors.Unsupported, "no device"),
        (ADD_TEN, {"engine": "reference", "device": "gpu"}, errors.Unsupported, "no device"),
        (ADD_TEN, {"engine": "openvino", "device": "GPU.7"}, errors.Unsupported, "no device"),
        (tflite_add(), {"device": "gpu"}, errors.Unsupported, "no device"),
        (tflite_add(), {"engine": "onnxruntime"}, errors.Unsupported, "use litert"),
        (b"not a model", {}, errors.InvalidModel, "not ONNX"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_what_cannot_be_had_is_refused(client, model, options, error, words):
    with pytest.raises(error, match=words):
        client.prepare(model, **options)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(catalogue, "_present", lambda package: package == "onnx")
    with pytest.raises(errors.Unsupported, match=r"pip install '\.\[litert\]'"):
        load(tflite_add())
    with pytest.raises(errors.Unsupported, match=r"pip install '\.\[openvino\]'"):
        load(ADD_TEN, engine="openvino")
    assert load(ADD_TEN).engine == load(ADD_TEN, engine="auto").engine == "reference"
    monkeypatch.setattr(catalogue, "_present", lambda package: package == "openvino")
    with pytest.raises(errors.Unsupported, match=r"pip install '\.\[litert\]'"):
        load(tflite_add())


def test_auto_reports_the_times_on_the_samples(client):
    with client.prepare(ADD_TEN, engine="auto", samples={"x": floats(1, 2, 3)}) as model:
        assert all(word in model.engine_reason for word in ("onnxruntime", "openvino", "µs", "the samples"))
        assert model.run([floats(1)])["y"] == 11


def slowed(session, seconds):
    bind = session.bind

    def slow_bind(*arguments):
        run = bind(*arguments)

        def call():
            time.sleep(seconds)
            return run()

        call.cancel = run.cancel
        return call

    session.bind = slow_bind
    return session


def staged_trial(rival_model, slow):
    """A real trial, in which OpenVINO gets `rival_model` and one engine is made slow."""

    def open_with(options):
        session = load(rival_model if options.engine else ADD_TEN, engine=options.engine)
        return slowed(session, 0.01) if session.engine == slow else session

    return open_fastest(files_of(ADD_TEN), Options(engine="auto"), open_with)


@pytest.mark.parametrize(("slow", "winner"), [("onnxruntime", "openvino"), ("openvino", "onnxruntime")])
def test_auto_keeps_the_faster_engine_also_in_its_export(slow, winner):
    session = staged_trial(ADD_TEN, slow)
    restored = open_compiled(session.export(), Options(engine="auto"))
    assert (session.engine, restored.engine, restored.reason) == (winner, winner, session.reason)
    assert restored.run([floats(1)])[0] == 11


@pytest.mark.parametrize(("width", "winner"), [(1, "onnxruntime"), (4, "openvino")])
def test_auto_counts_what_more_threads_would_gain(width, winner):
    """OpenVINO is made the slower on one thread, and the only one that gains from more."""

    def open_with(options):
        session = load(ADD_TEN, engine=options.engine)
        session.with_threads = lambda threads: load(ADD_TEN, engine="openvino") if options.engine else None
        return slowed(session, 0.03 if options.engine else 0.01)

    session = open_fastest(files_of(ADD_TEN), Options(engine="auto", width=width), open_with)
    assert session.engine == winner
    assert ("with 4 threads" in session.reason) == (width == 4)


def test_auto_rejects_a_faster_engine_that_disagrees():
    session = staged_trial(parse("(float[N] x) => (float[N] y) { y = Add(x, ten) }", ten=floats(10.01)), "onnxruntime")
    assert session.engine == "onnxruntime"
    assert "'y' disagrees" in session.reason


def test_auto_keeps_its_choice_for_an_engine_with_no_compiled_form():
    def open_with(options):
        session = load(tflite_add(), engine=options.engine)
        return slowed(session, 0.01) if options.engine else session

    session = open_fastest(files_of(tflite_add()), Options(engine="auto"), open_with)
    restored = open_compiled(session.export(), Options(engine="auto"))
    assert (restored.engine, restored.reason) == ("litert", session.reason)
    assert restored.run([floats(1, 2)])[0].tolist() == [11, 12]


def test_auto_asks_for_samples_when_it_cannot_make_up_inputs():
    model = parse("(float[N] x) => (float[7,1] y) { y = Reshape(x, to) }", to=np.array([7, 1]))
    assert "give samples" in load(model, engine="auto").reason
    assert "µs" in load(model, npz(x=np.zeros(7)), engine="auto").reason


def test_auto_never_takes_away_an_optional_input():
    session = load(parse("(float[1] x, float[1] w) => (float[1] y) { y = Add(x, w) }", w=floats(10)), engine="auto")
    assert "inputs or outputs differ" in session.reason
    assert session.run([floats(1), floats(2)])[0] == 3


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (npz(), "lack input 'x'"),
        (npz(x=floats(1), z=floats(1)), r"name \['z'\]"),
        (npz(x=floats([1])), r"must be float32\[N\]"),
        (npz(x=np.array(["one"])), r"must be float32\[N\]"),
        (npz(x=np.array([None])), "not a usable"),
        ({SAMPLES: b"junk"}, "not a usable"),
    ],
    ids=range(6),
)
def test_bad_samples_are_refused(samples, words):
    with pytest.raises(errors.InvalidArgument, match=words):
        load(ADD_TEN, samples, engine="auto")


def trial_with_bfloat16(error, tolerance, slow=("",)):
    """The real trial, with a stand-in for a CPU that has bfloat16: a model whose answer is off by `error` of it."""

    def open_with(options):
        model = parse("(float[N] x) => (float[N] y) { y = Add(x, ten) }", ten=floats(10 + 20 * error))
        session = load(model if options.precision else ADD_TEN, engine=options.engine)
        session.precision = options.precision
        return slowed(session, 0.01) if options.precision in slow else session

    options = Options(engine="auto", tolerance=tolerance)
    return open_fastest(files_of(ADD_TEN, npz(x=floats(1, 10))), options, open_with)


@pytest.mark.parametrize(
    ("error", "tolerance", "slow", "precision", "words"),
    [
        (0.005, 0.01, [""], "bf16", "openvino in bf16 is off by 0.5% of the largest output"),
        (0.02, 0.01, [""], "", "off by 2% of the largest output; openvino in bf16 is out"),
        (0.005, 0.01, ["bf16"], "", "off by 0.5%"),
        (0, 0, [""], "", "on the samples"),
    ],
    ids=["within", "beyond", "slower", "not asked for"],
)
def test_tolerance_lets_auto_take_bfloat16_if_it_is_close_and_faster(error, tolerance, slow, precision, words):
    session = trial_with_bfloat16(error, tolerance, slow)
    assert session.precision == precision
    assert words in session.reason
    assert ("bf16" in session.reason) == bool(tolerance)


def test_tolerance_gives_an_answer_within_it_on_any_cpu():
    session = load(ADD_TEN, npz(x=floats(1, 10)), engine="auto", tolerance=0.01)
    assert "is off by" in session.reason or "needs a device with bfloat16" in session.reason
    assert session.run([floats(1, 10)])[0] == pytest.approx([11, 20], abs=0.2)


@pytest.mark.parametrize(("tolerance", "words"), [(0.01, "samples"), (-1, "fraction"), (float("nan"), "fraction")])
def test_tolerance_needs_samples_and_a_fraction(tolerance, words):
    with pytest.raises(errors.InvalidArgument, match=words):
        load(ADD_TEN, engine="auto", tolerance=tolerance)
