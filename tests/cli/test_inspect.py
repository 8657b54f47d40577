import json
import random

import numpy as np
import onnx
import onnx.parser
import pytest

from nnservice import cli
from nnservice.model import Builder, Op
from tests.engines.models import tflite_add, tflite_signatures


@pytest.fixture(autouse=True)
def shared_daemon(daemon, monkeypatch):
    monkeypatch.setenv("NNSERVICE_TARGET", daemon.target)


def inspect(capsys, *arguments):
    code = cli.main(["inspect", *map(str, arguments)])
    captured = capsys.readouterr()
    return code, captured.out + captured.err


def save_onnx(path, body):
    header = '<ir_version: 10, opset_import: ["": 21, "acme": 1]> g (float[N, 2] x) => (float[N, 2] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), path)
    return path


def test_an_nnapi_model(tmp_path, capsys):
    b = Builder()
    x = b.input("pixels\x1b[2J", (None, 4), np.uint8, scale=0.5, zero_point=3)
    b.build(y=b.op(Op.RELU, b.op(Op.RELU, b.op(Op.DEQUANTIZE, x)))).save(tmp_path / "m.nnapi")

    code, text = inspect(capsys, tmp_path / "m.nnapi")

    assert code == 0
    assert text.splitlines() == [
        "format: NNAPI",
        "engine: onnxruntime (the default for this format)",
        "inputs:",
        "  pixels\\x1b[2J: uint8[?, 4], scale 0.5, zero point 3",
        "outputs:",
        "  y: float32[...]",
        "operations: 3 (2 RELU, 1 DEQUANTIZE)",
        "unsupported: none",
    ]


def test_the_optimised_graph_and_a_chosen_engine(tmp_path, capsys):
    path = save_onnx(tmp_path / "m.onnx", "a = Identity(x) y = Relu(a)")

    assert inspect(capsys, path, "--optimized")[1].endswith("optimized: 1 (1 Relu)\n  y = Relu(x)\n")
    report = json.loads(inspect(capsys, path, "--engine", "reference", "--json")[1])
    assert (report["engine"], report["reason"], report["operations"]) == ("reference", "as asked", ["Identity", "Relu"])
    assert report["inputs"][0]["shape"] == ["N", 2]


def test_unsupported_operations_are_listed_with_reasons(tmp_path, capsys):
    code, text = inspect(capsys, save_onnx(tmp_path / "m.onnx", "a = Relu(x) y = acme.Frobnicate(a)"))

    assert code == 1
    assert "  x: float32[N, 2]\n" in text
    assert "unsupported:\n  operation 1 (Frobnicate): " in text


def test_a_damaged_model_is_one_line(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(b"\xff" * 20)
    code, text = inspect(capsys, tmp_path / "m.onnx")
    assert (code, text.count("\n"), text.startswith("nnservice inspect: ")) == (1, 1, True)


def test_signatures_are_listed_by_a_private_daemon(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("NNSERVICE_TARGET")
    (tmp_path / "m.tflite").write_bytes(tflite_signatures())
    text = inspect(capsys, tmp_path / "m.tflite", "--signature", "aux")[1]
    assert "signatures: aux (shown), serving_default\n" in text
    assert "  negated: float32[2], also called aux_out:0\n" in text


def test_metadata_and_class_labels(tmp_path, capsys):
    header = '<ir_version: 10, producer_name: "me", opset_import: ["": 21, "ai.onnx.ml": 1]>'
    body = 'y = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "dog"]>(p)'
    text = f"{header} g (float[N, 2] x) => (seq(map(string, float)) y) {{ p = Softmax(x) {body} }}"
    model = onnx.parser.parse_model(text)
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, tmp_path / "m.onnx")
    shown = inspect(capsys, tmp_path / "m.onnx")[1]
    assert "metadata:\n  producer: me\n  graph_name: g\n  licence: MIT\n  labels of y: 2 (cat, dog)\n" in shown


def test_no_damage_to_a_tflite_file_kills_the_command(tmp_path, capsys):
    def missing_operand(model):
        model.subgraphs[0].operators[0].inputs = [-1, -1]

    chance, sound = random.Random(0), tflite_signatures()
    damaged = [sound[:at] + b"\xff" + sound[at + 1 :] for at in chance.sample(range(len(sound)), 8)]
    for content in [*damaged, tflite_add(edit=missing_operand)]:
        (tmp_path / "m.tflite").write_bytes(content)
        code, text = inspect(capsys, tmp_path / "m.tflite")
        assert text.startswith("format: " if code == 0 else ("format: ", "nnservice inspect: "))
    assert code == 1
