"""The process's connection to the daemon, whose engines are NNAPI's devices."""

import functools
import threading

from nnservice.client import Client
from nnservice.client.private import default_target
from nnservice.engines.catalogue import ENGINES, Format
from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, MAX_LOOP_TIMEOUT
from nnservice.errors import InvalidArgument, LeaseLost, Unavailable
from nnservice.ndk.codes import FEATURE_LEVEL, DeviceType
from nnservice.ndk.exports import Pointer, export, ffi, items, require_index
from nnservice.ndk.handles import Object

_connecting = threading.RLock()


def client() -> Client:
    with _connecting:
        return _connect()


@functools.cache
def _connect() -> Client:
    return Client(default_target())


def all_devices() -> list["Device"]:
    with _connecting:
        return _find_devices()


@functools.cache
def _find_devices() -> list["Device"]:
    """The default engine comes first."""
    offered = client().capabilities()
    return [
        Device(name, f"nnservice {offered.version}, {name} {offered.engines[name]}")
        for name, engine in ENGINES.items()
        if Format.NNAPI in engine.formats and name in offered.engines
    ]


def chosen_devices(devices: Pointer, count: int) -> list["Device"]:
    """The devices in a C array, the best first."""
    chosen = [Device.at(address) for address in items(devices, count)]
    if len(set(chosen)) != count:
        raise InvalidArgument("a device is listed twice")
    return sorted(chosen, key=lambda device: (device.engine == "reference", device.address))


class Device(Object):
    def __init__(self, engine: str, version: str) -> None:
        super().__init__()
        self.engine = engine
        # Programs know Android's own slow, exact device by this name, and avoid it or compare with it.
        name = "nnapi-reference" if engine == "reference" else f"nnservice-{engine}"
        self._name, self._version = (ffi.new("char[]", text.encode()) for text in (name, version))

    @export("Device_getName(const Device* device, const char** name)")
    def get_name(self, name: Pointer) -> None:
        """The device's name, which lasts as long as the process."""
        name[0] = self._name

    @export("Device_getVersion(const Device* device, const char** version)")
    def get_version(self, version: Pointer) -> None:
        """The versions of the daemon and the engine, as text that lasts as long as the process."""
        version[0] = self._version

    @export("Device_getType(const Device* device, int32_t* type)")
    def get_type(self, kind: Pointer) -> None:
        """A DeviceTypeCode."""
        kind[0] = DeviceType.CPU

    @export("Device_getFeatureLevel(const Device* device, int64_t* featureLevel)")
    def get_feature_level(self, level: Pointer) -> None:
        """A FeatureLevelCode."""
        level[0] = FEATURE_LEVEL

    @export("Device_wait(const Device* device)")
    def wait(self) -> None:
        """Wait until the daemon answers. DEAD_OBJECT means that it did not."""
        try:
            client().capabilities()
        except Unavailable as error:
            raise LeaseLost(str(error)) from None


@export("_getDeviceCount(uint32_t* numDevices)")
def get_device_count(count: Pointer) -> None:
    """The number of the daemon's engines that run NNAPI models."""
    count[0] = len(all_devices())


@export("_getDevice(uint32_t devIndex, Device** device)")
def get_device(index: int) -> Device:
    """A device, which is never freed. Device 0 is the default engine."""
    require_index(index, len(all_devices()), "device")
    return all_devices()[index]


@export("_getRuntimeFeatureLevel()", returns="int64_t")
def get_runtime_feature_level() -> int:
    """This library's FeatureLevelCode."""
    return FEATURE_LEVEL


@export("_getDefaultLoopTimeout()", returns="uint64_t")
def get_default_loop_timeout() -> int:
    """How long a WHILE may run by default, in nanoseconds."""
    return round(DEFAULT_LOOP_TIMEOUT * 1e9)


@export("_getMaximumLoopTimeout()", returns="uint64_t")
def get_maximum_loop_timeout() -> int:
    """The longest that a WHILE can be allowed, in nanoseconds."""
    return round(MAX_LOOP_TIMEOUT * 1e9)
