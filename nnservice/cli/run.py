"""Run a model once, on tensors from .npy, .npz or ONNX .pb files, and print or save its outputs."""

import argparse
import io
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

_OPTIONS = ("engine", "device", "precision", "signature")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model's file, or its name in the daemon's --models")
    parser.add_argument("inputs", nargs="*", metavar="[NAME=]FILE", help="without names, in the model's order")
    parser.add_argument("--engine", help="onnxruntime, openvino, litert, reference or auto")
    parser.add_argument("--device", help="one of the engine's devices")
    parser.add_argument("--precision", choices=["bf16"])
    parser.add_argument("--signature", help="of a .tflite model; `inspect` lists them")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="an .npz file; for one output, .npy or .pb")
    parser.add_argument("--json", action="store_true", help="print every value, as JSON")
    add_target(parser)


def main(args: argparse.Namespace) -> int:
    if args.output and args.output.suffix.lower() not in ("", ".npz", ".npy", ".pb"):
        raise InvalidArgument(f"cannot write {args.output.suffix} files: use .npz, .npy or .pb, or print with --json")
    options = {name: value for name in _OPTIONS if (value := getattr(args, name))}
    with connect(args) as client:
        named = (
            args.target
            and not Path(args.model).exists()
            and any(model.name == args.model for model in client.status().models)
        )
        model = client.model(args.model) if named else client.prepare(args.model, **options)
        if named and (ignored := [name for name, value in options.items() if value != model.engine]):
            served = f"the daemon serves {args.model!r} on {model.engine} with its own settings"
            raise InvalidArgument(f"{served}, which --{ignored[0]} cannot change: give the model's file instead")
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
    suffix = path.suffix.lower()
    if suffix in (".npy", ".pb") and len(outputs) != 1:
        raise InvalidArgument(f"the model has {len(outputs)} outputs, so they need an .npz file")
    if suffix == ".pb":
        content = tensorfile.proto(*next(iter(outputs.items())))
    else:
        arrays = {name: _storable(name, array) for name, array in outputs.items()}
        content = _npy(next(iter(arrays.values()))) if suffix == ".npy" else tensorfile.archive(arrays)
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InvalidArgument(f"cannot write {str(path)!r}: {error.strerror}") from None


def _npy(array: Array) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def _storable(name: str, array: Array) -> Array:
    if array.dtype != object:
        return _widened(array)
    if any(item.endswith("\0") for item in array.flat):
        raise InvalidArgument(f"a string of output {name!r} ends in NUL, which NumPy's files drop: use .pb or --json")
    return array.astype(str)


def _widened(array: Array) -> Array:
    """ml_dtypes' types as NumPy's own, without loss."""
    element = ElementType.of(array.dtype)
    return array if element < ElementType.BFLOAT16 else array.astype("f4" if "float" in str(element) else "i1")


def _describe(array: Array) -> dict[str, Any]:
    values = _widened(array)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    if values.dtype.kind == "f":  # JSON has no number for these
        values = np.where(np.isfinite(values), values.astype(object), values.astype(str).astype(object))
    return {"type": str(ElementType.of(array.dtype)), "shape": array.shape, "values": values.tolist()}
