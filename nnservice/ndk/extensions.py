"""Vendor extensions. No device has any, so these answer as Android does for an extension that it does not know."""

from nnservice.errors import Unsupported
from nnservice.ndk.compilation import Compilation
from nnservice.ndk.devices import Device
from nnservice.ndk.execution import Execution
from nnservice.ndk.exports import Pointer, export
from nnservice.ndk.model import Model

_DATA = "const void* data[length], size_t length"
_ATTRIBUTE = f"const char* extensionName, uint16_t attributeCodeWithinExtension, {_DATA}"


@export("Device_getExtensionSupport(const Device* device, const char* extensionName, bool* isExtensionSupported)")
def get_support(device: Device, name: Pointer, supported: Pointer) -> None:
    """Always false."""
    supported[0] = False


@export(
    "Model_getExtensionOperandType"
    "(Model* model, const char* extensionName, uint16_t operandCodeWithinExtension, int32_t* type)"
)
@export(
    "Model_getExtensionOperationType"
    "(Model* model, const char* extensionName, uint16_t operationCodeWithinExtension, OperationType* type)"
)
def refuse(*_: object) -> None:
    """BAD_DATA, since there are no extensions."""
    raise Unsupported("no device has a vendor extension")


@export(f"Model_setOperandExtensionData(Model* model, int32_t index, {_DATA})")
@export(f"Compilation_addExtensionAttribute(Compilation* compilation, {_ATTRIBUTE})")
def refuse_setting(owner: Model | Compilation, *_: object) -> None:
    """BAD_DATA, since there are no extensions."""
    owner.require_unsealed()
    refuse()


@export(f"Execution_addExtensionAttribute(Execution* execution, {_ATTRIBUTE})")
def refuse_attribute(execution: Execution, *_: object) -> None:
    """BAD_DATA, since there are no extensions."""
    execution.compilation.require_one_device()
    execution.require_preparing()
    refuse()
