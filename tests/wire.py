"""The daemon's protocols spoken by hand, as a client in another language would."""

import contextlib
import fcntl
import mmap
import os
import socket

import grpc
from google.protobuf.message_factory import GetMessageClass

from nnservice.v1 import execution_pb2 as ex
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import side_pb2

SERVICE = pb.DESCRIPTOR.services_by_name["NeuralNetworks"]


class Grpc(contextlib.AbstractContextManager):
    """`Grpc(target).Execute(request)`; a request may also be raw bytes."""

    def __init__(self, target, token=""):
        self.channel, self.token = grpc.insecure_channel(target, [("grpc.max_receive_message_length", -1)]), token

    def __getattr__(self, name):
        method = SERVICE.methods_by_name[name]
        kinds = ["stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming)]
        call = getattr(self.channel, "_".join(kinds))(
            f"/{SERVICE.full_name}/{name}",
            lambda request: request if isinstance(request, bytes) else request.SerializeToString(),
            GetMessageClass(method.output_type).FromString,
        )
        return lambda request, timeout=60: call(request, timeout, [("nnservice-lease", self.token)])

    def prepare(self, proto):
        return self.PrepareModel(iter([pb.PrepareRequest(data=proto.SerializeToString())])).id

    def __exit__(self, *_):
        self.channel.close()


@contextlib.contextmanager
def refused(code, text=""):
    try:
        yield
    except grpc.RpcError as error:
        assert (error.code().name, text in error.details()) == (code, True), error.details()
    else:
        raise AssertionError(f"the call succeeded, but should have failed with {code}")


class Side(contextlib.AbstractContextManager):
    def __init__(self, daemon):
        self.stack = contextlib.ExitStack()
        self.socket = self.stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.socket.settimeout(60)
        self.socket.connect(f"{daemon.socket}.fd")
        self.greeting = side_pb2.SideReply.FromString(self.socket.recv(4096))
        self.grpc = self.stack.enter_context(Grpc(daemon.target, self.greeting.lease.token))

    def call(self, fds=(), **request):
        socket.send_fds(self.socket, [side_pb2.SideRequest(**request).SerializeToString()], fds)
        reply, self.received, _, _ = socket.recv_fds(self.socket, 4096, 1)
        return side_pb2.SideReply.FromString(reply)

    def memfd(self, size, seals=fcntl.F_SEAL_SHRINK):
        fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
        self.stack.callback(os.close, fd)
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        return fd

    def pool(self, size=4096):
        """Its id and its memory."""
        fd = self.memfd(size)
        return self.call([fd], register_pool=pb.Pool(kind="ashmem", size=size)).id, mmap.mmap(fd, size)

    def burst(self, model, **fields):
        assert self.call(open_burst=side_pb2.OpenBurst(model=model, **fields)).id
        channel = self.stack.enter_context(socket.socket(fileno=self.received[0]))
        channel.settimeout(60)
        greeting = ex.Result.FromString(channel.recv(4096))
        assert greeting.burst, greeting
        return channel

    def __exit__(self, *_):
        self.stack.close()


def at(pool, offset, length, *shape, **fields):
    return ex.Argument(location=ex.Location(pool=pool, offset=offset, length=length), shape=shape, **fields)


def exchange(channel, inputs, outputs, **control):
    channel.send(ex.Execution(inputs=inputs, outputs=outputs, control=control or None).SerializeToString())
    return ex.Result.FromString(channel.recv(1 << 17))
