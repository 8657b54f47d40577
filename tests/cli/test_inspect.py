import json

import numpy as np
import onnx
import onnx.parser

from nnservice import cli
from nnservice.model import Builder, Op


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
