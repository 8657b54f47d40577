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


class WithCache(torch.nn.Module):
    """A decoder whose KV cache goes in and comes out as plain tensors. It gives the last token's logits."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, *past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key[:, :, :0], value[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = key, value
        everything = torch.arange(past[0].shape[2] + input_ids.shape[1])
        positions = everything[past[0].shape[2] :]
        mask = torch.where(everything <= positions[:, None], 0.0, -1e30)[None, None]
        states = self.model.transformer(
            input_ids, past_key_values=cache, attention_mask=mask, position_ids=positions[None], use_cache=True
        )[0]
        return self.model.lm_head(states[:, -1]), *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_distilgpt2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    names = [f"{layer}.{kind}" for layer in range(model.config.n_layer) for kind in ("key", "value")]
    inputs = {"input_ids": {0: "batch", 1: "new"}} | {f"past_key_values.{n}": {0: "batch", 2: "past"} for n in names}
    outputs = {"logits": {0: "batch"}} | {f"present.{name}": {0: "batch", 2: "past + new"} for name in names}
    torch.onnx.export(
        WithCache(model).eval(),
        (torch.zeros(1, 2, dtype=torch.int64), *(torch.zeros(1, 12, 3, 64) for _ in names)),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=inputs | outputs,
        opset_version=17,
        dynamo=False,
    )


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
    if not (path := directory / "distilgpt2.onnx").exists():
        with torch.no_grad():
            export_distilgpt2(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
