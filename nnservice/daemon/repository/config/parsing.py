"""Read a ModelConfig, and check all that can be checked without the model."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from google.protobuf import json_format, text_format

from nnservice.daemon.repository.config.fields import FIELDS, Treatment, entry_for, fields_set
from nnservice.daemon.repository.config.steps import check_wiring
from nnservice.daemon.repository.files import read_file
from nnservice.errors import InvalidArgument, InvalidModel, Unsupported
from nnservice.v1.foreign import open_inference

ENSEMBLE = "ensemble"

# The engine that each name of a backend or platform stands for.
_ENGINES = {"onnxruntime_onnx": "onnxruntime", "tflite": "litert"} | {
    name: name for name in ("onnxruntime", "openvino", "litert", "reference", ENSEMBLE)
}
_MAX_SIZE = 1 << 20


def read_config(path: str) -> Any:
    # Comments may be in any encoding, as they may for Triton.
    text = read_file(path, _MAX_SIZE).decode("utf-8-sig", errors="replace")
    with _blaming(repr(path)):
        return _checked(text_format.Parse(re.sub("\r\n?", "\n", text), open_inference.ModelConfig()))


def parse_config(text: str) -> Any:
    """The JSON form, in which a load request brings one."""
    with _blaming("the request's config"):
        if len(text) > _MAX_SIZE:
            raise InvalidModel(f"it has {len(text)} characters, but may have {_MAX_SIZE}")
        return _checked(json_format.Parse(text, open_inference.ModelConfig()))


def engine_of(config: Any) -> str:
    """Empty if the config leaves it open."""
    return _ENGINES.get(config.backend or config.platform, "")


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"{origin}: {error}") from None
    except (text_format.Error, json_format.Error, InvalidArgument) as error:
        raise InvalidModel(f"{origin}: {error}") from None


def _checked(config: Any) -> Any:
    _check_backend(config)
    for path in fields_set(config, Treatment.REFUSED):
        raise Unsupported(f"{entry_for(path)} is not supported. {FIELDS[entry_for(path)][1]}")
    if config.max_batch_size < 0:
        raise InvalidModel(f"max_batch_size is {config.max_batch_size}, but cannot be negative")
    for role in "input", "output":
        names = set()
        for tensor in getattr(config, role):
            _check_tensor(f"{role} {tensor.name!r}", tensor)
            if tensor.name in names:
                raise InvalidModel(f"{role} {tensor.name!r} is declared twice")
            names.add(tensor.name)
    _check_priorities(config.dynamic_batching)
    if (engine_of(config) == ENSEMBLE) != config.HasField("ensemble_scheduling"):
        raise InvalidModel('platform: "ensemble" and ensemble_scheduling go together, but it has only one of them')
    if engine_of(config) == ENSEMBLE:
        check_wiring(config)
    elif (
        config.max_batch_size > 1
        and not (config.input and config.output)
        and not config.WhichOneof("scheduling_choice")
    ):
        config.dynamic_batching.SetInParent()  # as Triton does when it completes a config from the model
    return config


def _check_backend(config: Any) -> None:
    for field in "backend", "platform":
        if (name := getattr(config, field)) and name not in _ENGINES:
            raise Unsupported(f"{field} is {name!r}, but nnservice has only {', '.join(sorted(_ENGINES))}")
    if config.backend and config.platform and _ENGINES[config.backend] != _ENGINES[config.platform]:
        raise InvalidModel(f"backend {config.backend!r} does not go with platform {config.platform!r}")


def _check_tensor(where: str, tensor: Any) -> None:
    if not tensor.name or not tensor.data_type or tensor.data_type not in open_inference.DataType.values_by_number:
        raise InvalidModel(f"{where} needs a name and a data_type")
    if min([*tensor.dims, *tensor.reshape.shape], default=0) < -1:
        raise InvalidModel(f"{where} has a negative extent other than -1 in its dims or reshape")
    if tensor.HasField("reshape") and _runs(tensor.dims) != _runs(tensor.reshape.shape):
        raise InvalidModel(f"{where} has dims {tensor.dims}, which cannot take the reshape {tensor.reshape.shape}")


def _runs(dims: Sequence[int]) -> list[int]:
    """The number of elements before, between and after the free extents. A reshape must keep each."""
    edges = [-1, *(axis for axis, extent in enumerate(dims) if extent == -1), len(dims)]
    return [math.prod(dims[start + 1 : end]) for start, end in pairwise(edges)]


def _check_priorities(batching: Any) -> None:
    levels = batching.priority_levels
    if levels and not all(1 <= n <= levels for n in (batching.default_priority_level, *batching.priority_queue_policy)):
        raise InvalidModel(f"default_priority_level and each priority_queue_policy must be from 1 to {levels}")
