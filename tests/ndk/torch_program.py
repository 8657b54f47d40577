"""A PyTorch program that knows nothing of nnservice. It saves its network's results from PyTorch and from NNAPI."""

import sys

import numpy as np
import torch
from torch import nn
from torch.ao import quantization
from torch.backends._nnapi.prepare import convert_model_to_nnapi


class Network(nn.Module):
    """A small MobileNet: a stem, an inverted residual block and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            nn.Conv2d(16, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU(), nn.Conv2d(32, 16, 1)
        )
        self.residual = torch.ao.nn.quantized.FloatFunctional()
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.residual.add(x, self.block(x)))


def quantized(network, images):
    torch.backends.quantized.engine = "qnnpack"
    whole = nn.Sequential(quantization.QuantStub(), network)
    whole.qconfig = quantization.get_default_qconfig("qnnpack")
    quantization.prepare(whole, inplace=True)
    for image in images:
        whole(image)
    quantize, network = quantization.convert(whole)
    return network, [quantize(image) for image in images]


def values(tensor):
    return (tensor.int_repr() if tensor.is_quantized else tensor).numpy()


torch.manual_seed(0)
torch.set_grad_enabled(False)
results = {}
for kind in ("float", "quantized"):
    network, images = Network().eval(), [torch.randn(1, 3, 32, 32) + torch.randn(1, 3, 1, 1) for _ in range(4)]
    if kind == "quantized":
        network, images = quantized(network, images)
    converted = convert_model_to_nnapi(torch.jit.trace(network, images[0]), images[0])
    results[f"{kind} torch"] = [values(network(image)) for image in images]
    results[f"{kind} nnapi"] = [values(converted(image)) for image in images]
np.savez(sys.argv[1], **results)
