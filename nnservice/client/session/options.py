"""What ONNX Runtime's session options, run options and providers mean here."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nnservice.errors import Unsupported

CPU, OPENVINO = "CPUExecutionProvider", "OpenVINOExecutionProvider"

Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None

# Each of these changes results. ONNX Runtime's options do not tell whether such a method has been called, so the
# methods are wrapped to leave a config entry, which ONNX Runtime itself ignores.
_SESSION_METHODS = (
    "register_custom_ops_library",
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
)
_RUN_METHODS = ("add_active_adapter",)
_SESSION_SWITCHES = (
    "session.set_denormal_as_zero",
    "optimization.enable_gelu_approximation",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
)


def threads_of(options: Any) -> int | None:
    """The thread count that `SessionOptions` pin. Raises for any that cannot be honoured."""
    if options is None:
        return None
    _refuse(options.get_session_config_entry, "SessionOptions", _SESSION_METHODS, _SESSION_SWITCHES)
    if options.optimized_model_filepath:
        raise Unsupported("SessionOptions.optimized_model_filepath is not written; see `nnservice inspect --optimized`")
    return max(0, options.intra_op_num_threads) or None


def check_run_options(options: Any) -> None:
    _refuse(options.get_run_config_entry, "RunOptions", _RUN_METHODS)


def choose_providers(providers: Providers, engines: Collection[str]) -> list[str]:
    """As ONNX Runtime does: in the order given, without those that are missing, and with the CPU's last."""
    available = [OPENVINO, CPU] if "openvino" in engines else [CPU]
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    for name in names:
        if name not in available and name != "AzureExecutionProvider":  # which runs no operator of a graph
            warnings.warn(f"the provider {name!r} is not available; there are {', '.join(available)}", stacklevel=4)
    return list(dict.fromkeys([*(name for name in names if name in available), CPU]))


def _refuse(entry: Callable[[str], str], kind: str, methods: Sequence[str], switches: Sequence[str] = ()) -> None:
    for name, key in [*((method, f"nnservice.{method}") for method in methods), *((key, key) for key in switches)]:
        with contextlib.suppress(RuntimeError):  # there is no such entry
            if entry(key) == "1":
                raise Unsupported(f"{name} of {kind} would change results, and the daemon cannot honour it")


def _record_calls(kind: Any, methods: Sequence[str], add_entry: Callable[[Any, str, str], None]) -> None:
    def recording(name: str, method: Callable[..., object], options: Any, *args: Any, **keywords: Any) -> object:
        result = method(options, *args, **keywords)
        add_entry(options, f"nnservice.{name}", "1")
        return result

    for name in methods:
        setattr(kind, name, functools.partialmethod(functools.partial(recording, name, getattr(kind, name))))


with contextlib.suppress(ImportError):
    _runtime = importlib.import_module("onnxruntime")
    _record_calls(_runtime.SessionOptions, _SESSION_METHODS, _runtime.SessionOptions.add_session_config_entry)
    _record_calls(_runtime.RunOptions, _RUN_METHODS, _runtime.RunOptions.add_run_config_entry)
