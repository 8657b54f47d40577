"""Export PyTorch models to ONNX. Runs in a venv of its own: `python export.py DIRECTORY`."""

import sys
from pathlib import Path

import torch
import transformers


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels, return_dict=False)[0]


def mobilenet_v2():
    """The standard architecture with seeded weights; its time does not depend on their values."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    # Fit the normalisation to the weights, or activations shrink into subnormal numbers, which are slow.
    model(torch.randn(8, 3, 224, 224))
    return model


MODELS = {
    "resnet50": lambda: transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
    "mobilenet_v2": mobilenet_v2,
    "dinov2_small": lambda: transformers.AutoModel.from_pretrained("facebook/dinov2-small"),
}


def main(directory):
    for name, build in MODELS.items():
        path = directory / f"{name}.onnx"
        if path.exists():
            continue
        partial = path.with_suffix(".partial")
        with torch.no_grad():
            torch.onnx.export(
                FirstOutput(build()).eval(),
                (torch.zeros(1, 3, 224, 224),),
                partial,
                input_names=["pixels"],
                output_names=["y"],
                dynamic_axes={"pixels": {0: "batch"}, "y": {0: "batch"}},
                opset_version=17,
                dynamo=False,
            )
        partial.rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
