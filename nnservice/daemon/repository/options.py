"""A model's options: from its config.pbtxt, and from its nnservice.toml, which wins."""

import tomllib
from typing import Any, NamedTuple

from nnservice.daemon.repository.config.parsing import engine_of
from nnservice.daemon.repository.files import read_file
from nnservice.errors import InvalidArgument, InvalidModel
from nnservice.v1 import service_pb2 as pb

_MAX_SIZE = 1 << 16
_PREFERENCES = [name.removeprefix("PREFERENCE_").lower() for name in pb.Preference.keys()[1:]]
_KIND_GPU = 1


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def _is_table(value: object, *types: type) -> bool:
    return value == "auto" or (isinstance(value, dict) and all(type(item) in types for item in value.values()))


# Each key's test, and what it asks for.
_STRING = (lambda value: isinstance(value, str), "a string")
_KEYS: dict[str, tuple[Any, str]] = {
    "engine": _STRING,
    "device": _STRING,
    "precision": _STRING,
    "threads": (_is_count, "a count"),
    "preference": (lambda value: value in _PREFERENCES, f"one of {', '.join(_PREFERENCES)}"),
    "max_batch": (_is_count, "a count"),
    "signature": _STRING,
    "pad": (lambda value: _is_table(value, int, float), '"auto" or a table of numbers'),
    "tolerance": (lambda value: type(value) in (int, float) and 0 <= value < 1, "a fraction from 0 to below 1"),
    "samples": _STRING,
    "state": (lambda value: _is_table(value, str), '"auto" or a table of output names'),
}


class Options(NamedTuple):
    model: pb.ModelOptions
    samples: str
    """The name of an .npz file, or empty."""
    device_origin: str
    """The field of the config that asked for the device, if one did."""


def read_settings(path: str) -> dict[str, Any]:
    try:
        settings = tomllib.loads(read_file(path, _MAX_SIZE).decode("utf-8-sig"))
        for key, value in settings.items():
            if key not in _KEYS:
                raise ValueError(f"{key!r} is not a setting; there are {', '.join(_KEYS)}")
            if not _KEYS[key][0](value):
                raise ValueError(f"{key} is {value!r}, but must be {_KEYS[key][1]}")
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path!r}: {error}") from None
    return settings


def combine(settings: dict[str, Any], config: Any) -> Options:
    values, origin = dict(settings), ""
    if config is not None:
        values = _from_config(config) | settings
        if "device" not in settings:
            values["device"], origin = _device(config, values["engine"])
    if "preference" in values:
        values["preference"] = f"PREFERENCE_{values['preference'].upper()}"
    for key in "pad", "state":
        if values.get(key) == "auto":
            values[f"{key}_auto"] = bool(values.pop(key))
    samples = values.pop("samples", "")
    return Options(pb.ModelOptions(**values), samples, origin)


def _parameter(config: Any, *keys: str) -> tuple[str, str]:
    """The first of these keys that the config has, and its value."""
    return next(((key, config.parameters[key].string_value) for key in keys if key in config.parameters), ("", ""))


def _from_config(config: Any) -> dict[str, Any]:
    values: dict[str, Any] = {"engine": engine_of(config)}
    if config.HasField("dynamic_batching"):
        values["max_batch"] = config.max_batch_size
        values["batch_delay_ns"] = min(config.dynamic_batching.max_queue_delay_microseconds * 1000, 1 << 62)
    if config.HasField("sequence_batching"):
        values["max_batch"] = config.max_batch_size
        values["state"] = {state.input_name: state.output_name for state in config.sequence_batching.state}
    key, threads = _parameter(config, "intra_op_thread_count", "INFERENCE_NUM_THREADS", "CPU_THREADS_NUM")
    if key:
        if not (threads.strip().isdecimal() and len(threads) < 10):
            raise InvalidModel(f"the config's parameter {key} is {threads!r}, but must be a count")
        values["threads"] = int(threads)
    if _parameter(config, "HINT_BF16", "ENFORCE_BF16")[1].upper() == "YES":
        values["precision"] = "bf16"
    return values


def _device(config: Any, engine: str) -> tuple[str, str]:
    if device := _parameter(config, "TARGET_DEVICE")[1]:
        return device, "the parameter TARGET_DEVICE"
    for group in config.instance_group:
        if group.kind == _KIND_GPU:
            name, separator = ("GPU", ".") if engine == "openvino" else ("cuda", ":")
            return separator.join([name, *map(str, group.gpus[:1])]), "instance_group's KIND_GPU"
    return "", ""
