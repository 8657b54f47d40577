"""The memory in which ONNX Runtime keeps intermediate tensors: one arena for all the sessions of a process."""

import functools
from typing import Any

import numpy as np
import onnx.parser
from onnxruntime.capi import _pybind_state as ort

_TINY = '<ir_version: 8, opset_import: ["": 17]> tiny (float x) => (float y) { y = Neg(x) }'


def share(settings: Any) -> None:
    """Have the session made with these settings use the arena."""
    _keeper()
    _opt_in(settings)


def shrink() -> None:
    """Free what no execution is using. ONNX Runtime does that only at the end of a run."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _run(_keeper(), options)


@functools.cache
def _keeper() -> Any:
    """A session that makes the arena's first allocation a small one, since that one is never freed."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    _opt_in(settings)
    session = ort.InferenceSession(settings, onnx.parser.parse_model(_TINY).SerializeToString(), False, False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set())
    _run(session, ort.RunOptions())
    return session


def _opt_in(settings: Any) -> None:
    settings.add_session_config_entry("session.use_env_allocators", "1")


def _run(session: Any, options: Any) -> None:
    session.run(["y"], {"x": np.zeros((), np.float32)}, options)
