import json

import numpy as np
import onnx
import pytest

from nnservice import cli
from nnservice.errors import InvalidModel
from nnservice.model import Model
from nnservice.numerics import tensorfile
from tests.daemons import eventually
from tests.engines.models import floats, parse, tflite_signatures

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
NEGATE = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")


@pytest.fixture
def run(daemon, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNSERVICE_TARGET", daemon.target)
    onnx.save(NEGATE, "m.onnx")
    np.save("x.npy", floats(1, -2))
    return lambda *arguments: (cli.main(["run", *arguments]), "".join(capsys.readouterr()))


@pytest.mark.parametrize("name", ["out.pb", "out.npy", "out.npz", "OUT.PB"])
def test_the_suffix_chooses_the_format(run, tmp_path, name):
    assert run("m.onnx", "x.npy", "-o", name)[0] == 0
    assert [y.tolist() for y in tensorfile.load(name).values()] == [[-1, 2]]
    assert (tmp_path / name).read_bytes().startswith(b"PK") == name.endswith("npz")


def test_outputs_that_a_format_cannot_hold_are_refused(run, tmp_path):
    onnx.save(parse("(float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Abs(x) }"), "two.onnx")
    assert run("two.onnx", "x.npy", "-o", "out.pb") == (
        1,
        "nnservice run: the model has 2 outputs, so they need an .npz file\n",
    )
    assert "cannot write .csv files" in run("m.onnx", "x.npy", "-o", "out.csv")[1]
    onnx.save(parse("(string[1] x) => (string[1] y) { y = Identity(x) }"), "text.onnx")
    (tmp_path / "x.pb").write_bytes(tensorfile.proto("x", np.array(["a\0"], object)))
    assert "ends in NUL" in run("text.onnx", "x.pb", "-o", "out.npy")[1]
    assert json.loads(run("text.onnx", "x.pb", "--json")[1])["y"]["values"] == ["a\0"]
    assert not list(tmp_path.glob("out.*"))


def test_a_served_model_refuses_options_that_it_would_ignore(run, start_daemon, tmp_path):
    (tmp_path / "models").mkdir()
    onnx.save(NEGATE, "models/negate.onnx")
    served = start_daemon("--models", tmp_path / "models")
    eventually(lambda: served.get("/readyz")[0] == 200)
    command = "negate", "x.npy", "--target", served.target
    assert run(*command, "--engine", "onnxruntime")[0] == 0
    code, text = run(*command, "--engine", "nonsense")
    assert (code, "--engine cannot change" in text) == (1, True)


def test_a_signature_is_chosen(run, tmp_path):
    (tmp_path / "m.tflite").write_bytes(tflite_signatures())
    assert json.loads(run("m.tflite", "x=x.npy", "--signature", "aux", "--json")[1])["negated"]["values"] == [-1, 2]


@pytest.mark.parametrize(
    ("pointer", "arguments"),
    [
        ("m.onnx", ["m.onnx"]),
        ("m.tflite", ["m.tflite", "--engine", "litert"]),
        ("m.bin", ["m.xml"]),
        ("weights.data", ["external.onnx"]),
        ("x.npy", ["m.onnx"]),
    ],
)
def test_a_git_lfs_pointer_is_named_as_one(run, tmp_path, pointer, arguments):
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(1, 2))
    onnx.save(model, "external.onnx", save_as_external_data=True, location="weights.data", size_threshold=0)
    (tmp_path / "m.xml").write_text("<net/>")
    (tmp_path / pointer).write_bytes(POINTER)
    code, text = run(*arguments, "x.npy")
    assert (code, "is a Git LFS pointer" in text) == (1, True)


def test_loading_an_nnapi_pointer_says_so_too(tmp_path):
    (tmp_path / "m.nnapi").write_bytes(POINTER)
    with pytest.raises(InvalidModel, match="Git LFS"):
        Model.load(tmp_path / "m.nnapi")
