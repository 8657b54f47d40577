"""What becomes of each field of config.pbtxt. tools/document_config.py makes docs/config.md from this table."""

import enum
from collections.abc import Iterator
from typing import Any


class Treatment(enum.Enum):
    HONOURED = enum.auto()
    IGNORED = enum.auto()
    """It cannot change a result. The log names it."""
    REFUSED = enum.auto()
    """It would change results, and we cannot do it. The load fails."""


_TENSORRT = "It is for TensorRT."
_RAGGED = "Ragged batches are not offered; `pad` in nnservice.toml batches inputs of unequal length."

# A field that is not listed is treated as the nearest one above it. `parameters` are listed by key.
# Fields that share a line are separated by spaces.
TABLE: dict[Treatment, dict[str, str]] = {
    Treatment.HONOURED: {
        "name": "The folder's name is the one that is served; the log says if they differ.",
        "platform backend": "`onnxruntime`, `onnxruntime_onnx`, `openvino`, `tflite`, `ensemble`, or the name of "
        "one of our engines. Any other fails the load.",
        "version_policy": "`latest`, `all` or `specific`. A request chooses among the versions that are served.",
        "default_model_filename": "The model's file in each version's folder.",
        "max_batch_size": "Above 0, every tensor has a first axis of at most this many rows, which `dims` leave out.",
        "input output": "`name`, `data_type`, `dims`, `reshape` and `optional` are checked against the model, and "
        "requests against them. A scalar is `dims: [1]`. An output that is not listed is not offered.",
        "input.format": "Reported to clients.",
        "output.label_filename": "One class name a line, for classification.",
        "dynamic_batching": "Requests are joined, up to `max_batch_size` rows, if the model's rows are independent.",
        "dynamic_batching.max_queue_delay_microseconds": "How long a request may wait for others to join it.",
        "dynamic_batching.priority_levels dynamic_batching.default_priority_level": "The range and the default of a "
        "request's `priority`.",
        "dynamic_batching.default_queue_policy dynamic_batching.priority_queue_policy": "How long requests may wait, "
        "and how many.",
        "dynamic_batching.preserve_ordering": "The requests of a stream are always answered in order.",
        "sequence_batching": "State, control inputs and the idle timeout of sequences.",
        "ensemble_scheduling": "The steps of an ensemble.",
        "model_warmup": "Run before the version is served, in place of made-up inputs. A failure fails the load.",
        "instance_group.kind instance_group.gpus": "`KIND_GPU` asks the engine for the first GPU listed, and fails "
        "the load if there is none. The other kinds run on the CPU.",
        "parameters.intra_op_thread_count parameters.INFERENCE_NUM_THREADS parameters.CPU_THREADS_NUM": "The threads "
        "of one execution, as `threads`.",
        "parameters.TARGET_DEVICE": "OpenVINO's device, as `device`.",
        "parameters.HINT_BF16 parameters.ENFORCE_BF16": '`YES` is `precision = "bf16"`.',
    },
    Treatment.IGNORED: {
        "instance_group": "One worker runs as many executions at once as there are cores.",
        "optimization": "The engine optimises the graph for the machine.",
        "dynamic_batching.preferred_batch_size": "The worker chooses each batch's size.",
        "sequence_batching.direct sequence_batching.oldest": "The worker schedules the steps of all sequences.",
        "sequence_batching.state.use_same_buffer_for_input_output sequence_batching.state.use_growable_memory": "State "
        "is bound in place, and grows as needed.",
        "ensemble_scheduling.max_inflight_requests": "Each step runs once for a request.",
        "parameters": "Other parameters tune a backend's memory and threads.",
        "response_cache": "Every request is executed.",
        "cc_model_filenames": "It chooses a file by a GPU's compute capability.",
        "metric_tags model_metrics": "The metrics are nnservice's own.",
    },
    Treatment.REFUSED: {
        "runtime": "Other runtimes cannot be loaded.",
        "input.allow_ragged_batch batch_input batch_output": _RAGGED,
        "input.is_shape_tensor output.is_shape_tensor input.is_non_linear_format_io output.is_non_linear_format_io "
        "instance_group.profile instance_group.secondary_devices": _TENSORRT,
        "model_operations parameters.CPU_EXTENSION_PATH": "Libraries of custom operators are not loaded.",
        "model_transaction_policy.decoupled sequence_batching.iterative_sequence": "A request has exactly one answer.",
        "model_repository_agents": "Agents, which may check or decrypt a model, are not run.",
        "ensemble_scheduling.step.model_namespace": "There is one repository, and so no namespaces.",
    },
}

FIELDS = {
    path: (treatment, text)
    for treatment, rows in TABLE.items()
    for paths, text in rows.items()
    for path in paths.split()
}


def entry_for(path: str) -> str:
    """The listed field that stands for this one, or "" if there is none."""
    while path and path not in FIELDS:
        path = path.rpartition(".")[0]
    return path


def fields_set(config: Any, treatment: Treatment) -> list[str]:
    """Those of this treatment to which a config gives a value."""
    return sorted({path for path in _leaves(config, "") if FIELDS[entry_for(path)][0] is treatment})


def _leaves(message: Any, prefix: str) -> Iterator[str]:
    for field, value in message.ListFields():
        path = prefix + field.name
        if path == "parameters":
            yield from (f"{path}.{key}" for key in value)
        elif field.message_type is None or field.message_type.GetOptions().map_entry:
            yield path
        else:
            for item in value if field.is_repeated else [value]:
                yield from _leaves(item, path + ".")
