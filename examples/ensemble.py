"""Classify photos of any size with an ensemble: preprocessing, an ImageNet network, and postprocessing."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from PIL import Image

from nnservice import Client

HEADER = '<ir_version: 9, opset_import: ["": 19]>'

# Scale the shorter side to 256, keep the middle 224 by 224, and normalise each colour.
PREPROCESS = """
preprocess (uint8[H, W, 3] photo) => (float[1, 3, 224, 224] pixels)
<int64[2] side = {256, 256}, int64[2] crop = {224, 224}, int64[1] first = {0},
 float[3] mean = {123.675, 116.28, 103.53}, float[3] deviation = {58.395, 57.12, 57.375}> {
    colours = Cast<to = 1>(photo)
    planes = Transpose<perm = [2, 0, 1]>(colours)
    batch = Unsqueeze(planes, first)
    scaled = Resize<mode = "linear", antialias = 1, axes = [2, 3], keep_aspect_ratio_policy = "not_smaller">(
        batch, , , side)
    middle = CenterCropPad<axes = [2, 3]>(scaled, crop)
    by_colour = Constant<value_ints = [3, 1, 1]>()
    means = Reshape(mean, by_colour)
    deviations = Reshape(deviation, by_colour)
    centred = Sub(middle, means)
    pixels = Div(centred, deviations)
}"""

POSTPROCESS = """
postprocess (float[1, C] logits) => (string[1, 3] names, float[1, 3] chances) <int64[1] k = {3}> {
    all = Softmax(logits)
    chances, classes = TopK(all, k)
    names = Gather(labels, classes)
}"""

CONFIG = """
platform: "ensemble"
input { name: "photo" data_type: TYPE_UINT8 dims: [-1, -1, 3] }
output { name: "names" data_type: TYPE_STRING dims: [1, 3] }
output { name: "chances" data_type: TYPE_FP32 dims: [1, 3] }
ensemble_scheduling {
  step {
    model_name: "preprocess"
    input_map { key: "photo" value: "photo" }
    output_map { key: "pixels" value: "pixels" }
  }
  step {
    model_name: "network"
    input_map { key: "NETWORK_INPUT" value: "pixels" }
    output_map { key: "NETWORK_OUTPUT" value: "logits" }
  }
  step {
    model_name: "postprocess"
    input_map { key: "logits" value: "logits" }
    output_map { key: "names" value: "names" }
    output_map { key: "chances" value: "chances" }
  }
}
"""


def build(network, labels, models):
    (models / "classify").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(network, models / "network.onnx")
    onnx.save(onnx.parser.parse_model(HEADER + PREPROCESS), models / "preprocess.onnx")
    postprocess = onnx.parser.parse_model(HEADER + POSTPROCESS)
    names = np.array(labels.read_text("utf-8-sig").splitlines(), object)
    postprocess.graph.initializer.append(onnx.numpy_helper.from_array(names, "labels"))
    onnx.save(postprocess, models / "postprocess.onnx")
    graph = onnx.load(network).graph
    config = CONFIG.replace("NETWORK_INPUT", graph.input[0].name).replace("NETWORK_OUTPUT", graph.output[0].name)
    (models / "classify" / "config.pbtxt").write_text(config)


def ask(target, photos):
    with Client(target) as client:
        model = client.model("classify")
        for photo in photos:
            answer = model.run({"photo": np.asarray(Image.open(photo).convert("RGB"))})
            for name, chance in zip(answer["names"][0], answer["chances"][0], strict=True):
                print(f"{photo}: {chance:6.1%}  {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("build", help="write the ensemble and its steps into a folder of models")
    command.add_argument("network", type=Path, help="an ONNX classifier of float32[1, 3, 224, 224], such as ResNet-50")
    command.add_argument("labels", type=Path, help="its classes, one a line")
    command.add_argument("models", type=Path)
    command.set_defaults(function=build)
    command = commands.add_parser("ask", help="classify photos on a daemon that serves that folder")
    command.add_argument("target", help="unix:PATH or HOST:PORT")
    command.add_argument("photos", nargs="+")
    command.set_defaults(function=ask)
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
