"""The ensemble example, around a network that only measures each colour."""

import numpy as np
import onnx
from PIL import Image

from examples import ensemble
from tests import graphs
from tests.daemons import eventually


def test_a_photo_is_cropped_normalised_and_named(tmp_path, start_daemon, capsys):
    body = "logits = ReduceMean<keepdims = 0>(image, axes)"
    network = graphs.model("(float[B, 3, 224, 224] image) => (float[B, 3] logits)", body, "int64[2] axes = {2, 3}")
    onnx.save(network, tmp_path / "network.onnx")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    photo = np.full((300, 900, 3), (0, 0, 255), np.uint8)
    photo[:, 300:600] = (100, 200, 50)  # only this third is in the crop
    Image.fromarray(photo).save(tmp_path / "photo.png")
    ensemble.build(tmp_path / "network.onnx", tmp_path / "labels.txt", tmp_path / "models")
    daemon = start_daemon("--models", tmp_path / "models")
    eventually(lambda: daemon.status().ready)

    ensemble.ask(daemon.target, [tmp_path / "photo.png"])

    weights = np.exp((np.array([100, 200, 50]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    red, green, blue = (f"{chance:.1%}" for chance in weights / weights.sum())
    printed = [line.split()[-2:] for line in capsys.readouterr().out.splitlines()]
    assert printed == [[green, "green"], [red, "red"], [blue, "blue"]]
