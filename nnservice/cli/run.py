"""Run a model once, on tensors from .npy, .npz or ONNX .pb files, and print or save its outputs."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnservice.cli import printable
from nnservice.cli.connection import add_target, connect
from nnservice.errors import InvalidArgument
from nnservice.model.signature import TensorSpec
from nnservice.numerics import tensorfile
from nnservice.numerics.elements import Array, ElementType


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model's file, or its name in the daemon's --models")
    parser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help="without names, in the model's order")
    parser.add_argument("--engine", help="onnxruntime, openvino, litert, reference or auto")
    parser.add_argument("--device", help="one of the engine's devices")
    parser.add_argument("--precision", choices=["bf16"])
    parser.add_argument("--output", "-o", type=Path, metavar="FILE.npz", help="save the outputs there")
    parser.add_argument("--json", action="store_true", help="print every value, as JSON")
    add_target(parser)


def main(args: argparse.Namespace) -> int:
    with connect(args) as client:
        named = (
            args.target
            and not Path(args.model).exists()
            and any(model.name == args.model for model in client.status().models)
        )
        options = {"engine": args.engine, "device": args.device, "precision": args.precision}
        model = client.model(args.model) if named else client.prepare(args.model, **options)
        outputs = model.run(read_inputs(args.inputs, model.inputs))
    if args.output:
        _save(args.output, outputs)
    if args.json:
        print(json.dumps({name: _describe(array) for name, array in outputs.items()}))
    else:
        for name, array in outputs.items():
            print(f"{printable(name)}: {ElementType.of(array.dtype)}{list(array.shape)}")
            if not args.output:
                print(array)
    return 0


def read_inputs(words: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """An archive gives all its tensors by their own names; any other file without a name is the next free input."""
    names = [spec.name for spec in specs]
    inputs: dict[str, Array] = {}
    for word in words:
        name, path = ("", word) if "=" not in word or Path(word).exists() else word.split("=", 1)
        tensors = tensorfile.load(path)
        if len(tensors) == 1 and (name or not tensors.keys() <= {*names}):
            name = name or next((free for free in names if free not in inputs), "")
            if not name:
                raise InvalidArgument(f"{path!r} is one file too many: the model has {len(names)} inputs")
            tensors = {name: next(iter(tensors.values()))}
        elif name:
            if name not in tensors:
                raise InvalidArgument(f"{path!r} holds {', '.join(map(repr, tensors))}, but not {name!r}")
            tensors = {name: tensors[name]}
        if twice := inputs.keys() & tensors.keys():
            raise InvalidArgument(f"input {min(twice)!r} is given twice")
        inputs |= tensors
    return inputs


def _save(path: Path, outputs: dict[str, Array]) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise InvalidArgument(f"the model has {len(outputs)} outputs, so they need an .npz file")
    arrays = {name: _portable(array) for name, array in outputs.items()}
    try:
        with path.open("wb") as stream:
            if path.suffix == ".npy":
                np.save(stream, next(iter(arrays.values())))
            else:
                stream.write(tensorfile.archive(arrays))
    except OSError as error:
        raise InvalidArgument(f"cannot write {str(path)!r}: {error.strerror}") from None


def _portable(array: Array) -> Array:
    """In a type that NumPy can store and name: strings as text, and ml_dtypes' types widened without loss."""
    element = ElementType.of(array.dtype)
    if element is ElementType.STRING:
        return array.astype(str)
    return array if element < ElementType.BFLOAT16 else array.astype("f4" if "float" in str(element) else "i1")


def _describe(array: Array) -> dict[str, Any]:
    values = _portable(array)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    if values.dtype.kind == "f":  # JSON has no number for these
        values = np.where(np.isfinite(values), values.astype(object), values.astype(str).astype(object))
    return {"type": str(ElementType.of(array.dtype)), "shape": array.shape, "values": values.tolist()}
