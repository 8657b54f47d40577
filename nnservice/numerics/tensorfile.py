"""Tensors in files: NumPy's .npy and .npz, and ONNX's TensorProto."""

import io
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from nnservice import lfs
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Array, ElementType, native

_NUMPY_MAGIC = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


def load(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Every tensor in the file, row-major and in this machine's byte order.

    The one tensor of a .npy file is named "", and that of a .pb file has the name stored with it, perhaps "".
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            head = file.read(64)
        if lfs.is_pointer(head):
            raise InvalidArgument(lfs.POINTER)
        is_numpy = head.startswith(_NUMPY_MAGIC)
        if not is_numpy and path.suffix.lower() != ".pb":
            raise InvalidArgument("is not a NumPy .npy or .npz file, nor an ONNX tensor named *.pb")
        tensors = _load_numpy(path) if is_numpy else _load_proto(path)
        return {name: _checked(array) for name, array in tensors.items()}
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror or error}") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


def archive(tensors: Mapping[str, Array]) -> bytes:
    """An .npz file. Unlike np.savez it takes any names, and gives the same bytes for the same tensors."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as zipped:
        for name, array in tensors.items():
            with zipped.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.kind == "O" else array)
    return stream.getvalue()


def proto(name: str, array: Array) -> bytes:
    """A .pb file."""
    from onnx import TensorProto, numpy_helper

    if array.dtype != object:
        return bytes(numpy_helper.from_array(array, name).SerializeToString())
    items = [item.encode(errors="surrogateescape") for item in array.flat]
    tensor = TensorProto(name=name, data_type=TensorProto.STRING, dims=array.shape, string_data=items)
    return bytes(tensor.SerializeToString())


def _load_numpy(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except MemoryError as error:
        raise InvalidArgument(f"is damaged or too large: {error}") from None
    # NumPy parses the header as Python, and zipfile has errors of its own for encryption and unknown methods.
    except (
        ValueError,
        EOFError,
        TypeError,
        SyntaxError,
        TokenError,
        OverflowError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if "allow_pickle=False" in str(error):
            raise InvalidArgument("holds pickled objects, which could run code; save text with dtype=str") from None
        raise InvalidArgument(f"is a damaged NumPy file: {error}") from None


def _load_proto(path: Path) -> dict[str, Array]:
    from google.protobuf.message import DecodeError
    from onnx import TensorProto, numpy_helper

    try:
        tensor = TensorProto.FromString(path.read_bytes())
    except DecodeError:
        raise InvalidArgument("is damaged, or is not an ONNX TensorProto") from None
    if tensor.data_type not in list(ElementType) or min(tensor.dims, default=0) < 0:
        raise InvalidArgument("is not an ONNX TensorProto: it has no element type and shape")
    if tensor.data_location == TensorProto.EXTERNAL:
        raise InvalidArgument("keeps its values in another file; save the tensor with its data inside")
    try:
        if tensor.data_type == TensorProto.STRING:  # onnx's own reader refuses bytes that are not UTF-8
            items = [item.decode(errors="surrogateescape") for item in tensor.string_data]
            return {tensor.name: np.array(items, object).reshape(tuple(tensor.dims))}
        return {tensor.name: numpy_helper.to_array(tensor)}
    except (ValueError, TypeError) as error:
        raise InvalidArgument(f"is a damaged ONNX tensor: {error}") from None


def _checked(array: object) -> Array:
    if not isinstance(array, np.ndarray):
        raise InvalidArgument("is a zip archive of something other than arrays")
    if array.dtype.name.startswith("void"):
        raise InvalidArgument(
            "holds records or untyped bytes. NumPy saves bfloat16 and float8 without their type: use an ONNX .pb tensor"
        )
    ElementType.of(array.dtype)
    return native(array)
