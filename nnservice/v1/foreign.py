"""Services that others defined, each in a descriptor pool of its own.

In protobuf's default pool their names would clash with the generated modules of their own clients.
"""

from importlib.resources import files
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass


class Protocol:
    """What protos/foreign/NAME.proto states: its one `service`, and as attributes each message class and enum."""

    def __init__(self, name: str) -> None:
        (proto,) = FileDescriptorSet.FromString(files(__package__).joinpath(f"{name}.binpb").read_bytes()).file
        file = DescriptorPool().AddSerializedFile(proto.SerializeToString())
        (self.service,) = file.services_by_name.values()
        vars(self).update({name: GetMessageClass(message) for name, message in file.message_types_by_name.items()})
        vars(self).update(file.enum_types_by_name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.service.file.name} has no message {name!r}")


open_inference = Protocol("open_inference")
"""Shared, because a message of one descriptor pool cannot hold one of another."""
