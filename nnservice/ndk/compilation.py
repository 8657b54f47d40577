"""ANeuralNetworksCompilation: a model that the daemon has prepared."""

import contextlib
import enum
import hashlib
import os
from typing import Any

from nnservice.client import PreparedModel
from nnservice.errors import InvalidArgument, NotFound
from nnservice.memory.pool import ALIGNMENT
from nnservice.model import Operand
from nnservice.ndk.codes import BYTE_SIZE_OF_CACHE_TOKEN, Preference, Priority
from nnservice.ndk.devices import Device, chosen_devices, client
from nnservice.ndk.exports import Pointer, export, export_free, ffi, require_index
from nnservice.ndk.handles import Finishable
from nnservice.ndk.model import Model


class Compilation(Finishable):
    prepared: PreparedModel
    """Once it is finished."""

    def __init__(self, model: Model, devices: list[Device]) -> None:
        super().__init__()
        model.require_finished()
        self._graph, self._devices = self.use(model).graph, devices
        main = self._graph.main
        self.operands = {
            "input": [main.operands[index] for index in main.inputs],
            "output": [main.operands[index] for index in main.outputs],
        }
        self.names = {"input": main.input_names, "output": main.output_names}
        self._options: dict[str, Any] = {"engine": devices[0].engine if devices else None}
        self._cache_key = b""

    @staticmethod
    @export("Compilation_create(Model* model, Compilation** compilation)")
    def create(model: Model) -> "Compilation":
        """Start compiling a finished model for the daemon's default engine."""
        return Compilation(model, [])

    @staticmethod
    @export(
        "Compilation_createForDevices"
        "(Model* model, const Device* const* devices, uint32_t numDevices, Compilation** compilation)"
    )
    def create_for_devices(model: Model, devices: Pointer, count: int) -> "Compilation":
        """Start compiling a finished model for one of these devices. Timeouts and durations need a list of one."""
        return Compilation(model, chosen_devices(devices, count))

    @export_free("Compilation")
    def free(self) -> None:
        """Free a compilation. The daemon releases the model once its executions are freed too."""
        super().free()

    def close(self) -> None:
        if self.finished:
            self.prepared.close()

    @export("Compilation_setPreference(Compilation* compilation, int32_t preference)")
    def set_preference(self, code: int) -> None:
        """A PreferenceCode. The default is FAST_SINGLE_ANSWER."""
        self._choose("preference", Preference, code)

    @export("Compilation_setPriority(Compilation* compilation, int priority)")
    def set_priority(self, code: int) -> None:
        """A PriorityCode, which ranks this process's models against each other."""
        self._choose("priority", Priority, code)

    @export("Compilation_setTimeout(Compilation* compilation, uint64_t duration)")
    def set_timeout(self, duration: int) -> None:
        """Limit `finish` to this many nanoseconds, or lift the limit with 0."""
        self.require_unsealed()
        self.require_one_device()
        self._options["timeout"] = duration / 1e9 or None

    @export("Compilation_setCaching(Compilation* compilation, const char* cacheDir, const uint8_t* token)")
    def set_caching(self, folder: Pointer, token: Pointer) -> None:
        """Look for the model in the daemon's cache, by a token of 32 bytes that no other model in `cacheDir` has."""
        self.require_unsealed()
        # The daemon's tokens belong to a user, but Android's to an application, which its folder stands for.
        application = os.path.realpath(os.fsencode(ffi.string(folder)))
        self._cache_key = bytes(ffi.buffer(token, BYTE_SIZE_OF_CACHE_TOKEN)) + application

    @export("Compilation_finish(Compilation* compilation)")
    def finish(self) -> None:
        """Have the daemon prepare the model."""
        self.require_unsealed()
        self.sealed = True
        self.prepared = self._prepare()
        self.finished = True

    def operand(self, side: str, index: int) -> Operand:
        require_index(index, len(self.operands[side]), side)
        return self.operands[side][index]

    def require_one_device(self) -> None:
        if len(self._devices) != 1:
            raise InvalidArgument("this needs a compilation from createForDevices, with exactly one device")

    def _choose(self, option: str, codes: type[enum.IntEnum], code: int) -> None:
        self.require_unsealed()
        if code not in list(codes):
            raise InvalidArgument(f"{code} is not a {codes.__name__}Code")
        self._options[option] = codes(code).name.lower()

    def _prepare(self) -> PreparedModel:
        options, token = self._options, None
        if self._cache_key:
            token = hashlib.sha256(
                repr((self._cache_key, options["engine"], options.get("preference"))).encode()
            ).digest()
            with contextlib.suppress(NotFound):
                priority = options.get("priority", "medium")
                return client().prepare_from_cache(token, priority=priority, timeout=options.get("timeout"))
        return client().prepare(self._graph, cache_token=token, **options)


def _export_layout_query(side: str, what: str, answer: int, comment: str) -> None:
    def query(compilation: Compilation, index: int, result: Pointer) -> None:
        compilation.require_finished()
        compilation.operand(side, index)
        result[0] = answer

    query.__doc__ = comment
    name = f"Compilation_getPreferredMemory{what.title()}For{side.title()}"
    export(f"{name}(const Compilation* compilation, uint32_t index, uint32_t* {what})")(query)


for _side in ("input", "output"):
    _export_layout_query(
        _side, "alignment", ALIGNMENT, f"The best alignment for an {_side}, in bytes. Any other works."
    )
    _export_layout_query(_side, "padding", 1, f"The best multiple for an {_side}'s length: 1, since padding is unused.")
