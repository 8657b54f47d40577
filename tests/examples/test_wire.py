"""What docs/protocols.md promises to a client that has only sockets and the messages."""

import contextlib
import fcntl
import mmap
import os
import re
import select
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from nnservice import errors
from nnservice.channel.wire import unpack_error
from nnservice.edges.transport.status import status_of
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2, side_pb2
from tests import graphs

PAGE = (Path(__file__).resolve().parents[2] / "docs/protocols.md").read_text()


def rows(heading):
    """The cells of the first table after a heading."""
    table = re.search(r"\| ---.*\n((?:\|.*\n)+)", PAGE.partition(heading)[2])[1]
    return [line.strip("| ").split(" | ") for line in table.splitlines()]


def at(offset, length):
    return {"pool": 1, "offset": offset, "length": length}


class Wire:
    """A lease, a pool and a channel to y = x + n, which takes n steps."""

    def __init__(self, stack, path, model):
        self.side = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.side.connect(f"{path}.fd")
        assert side_pb2.SideReply.FromString(self.side.recv(120_000)).lease.token
        file = stack.enter_context(open(os.memfd_create("pool", os.MFD_ALLOW_SEALING), "r+b"))  # noqa: SIM115
        file.truncate(16)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        memory = mmap.mmap(file.fileno(), 16)
        self.n, self.x, self.y = (np.frombuffer(memory, kind, 1, to) for kind, to in [("i8", 0), ("f4", 8), ("f4", 12)])
        assert self.call([file.fileno()], register_pool={"kind": "ashmem", "size": 16})[0] == 1
        burst, (fd,) = self.call([], open_burst={"model": model})
        self.channel = stack.enter_context(socket.socket(fileno=fd))
        assert self.reply().burst == burst

    def call(self, fds, **request):
        socket.send_fds(self.side, [side_pb2.SideRequest(**request).SerializeToString()], fds)
        packet, fds, _, _ = socket.recv_fds(self.side, 120_000, 1)
        return side_pb2.SideReply.FromString(packet).id, fds

    def send(self, n, output=None, **control):
        self.n[0] = n
        inputs = [{"location": at(0, 8)}, {"location": at(8, 4), "shape": [1]}]
        outputs = [{"location": at(12, 4)} if output is None else output]
        self.channel.send(pb.Execution(inputs=inputs, outputs=outputs, control=control or None).SerializeToString())

    def reply(self):
        packet = self.channel.recv(120_000)
        return pb.Result.FromString(packet) if packet else None


@pytest.fixture
def wire(daemon, client):
    with client.prepare(graphs.count()) as model, contextlib.ExitStack() as stack:
        yield Wire(stack, daemon.socket, model.id)


def test_the_table_of_fields_matches_the_protos():
    for message, fields in rows("### The fields"):
        descriptor = side_pb2.DESCRIPTOR.pool.FindMessageTypeByName(f"nnservice.v1.{message.strip('`')}")
        listed = re.findall(r"(\d+) `(\w+)`", fields)

        assert listed
        assert listed == [(str(descriptor.fields_by_name[name].number), name) for _, name in listed]


def test_every_call_and_every_kind_of_error_is_described_with_its_status():
    listed = {kind: row[1] for row in rows("## Errors") for kind in re.findall(r"`(\w+)`", row[0])}

    assert {f"KIND_{kind}" for kind in listed} == set(pb.Error.Kind.keys())
    for kind, status in listed.items():
        error = type(unpack_error(pb.Error(kind=f"KIND_{kind}")))
        if error is not errors.OutputInsufficientSize:
            assert status == f"`{status_of(error(''), '')[0].name}`"
    methods = service_pb2.DESCRIPTOR.services_by_name["NeuralNetworks"].methods
    assert [method.name for method in methods if f"`{method.name}`" not in PAGE] == []


def test_errors_and_binding_leave_the_channel_open(wire):
    wire.send(5, bind_only=True)
    assert not wire.reply().HasField("error")
    wire.send(5, output={})
    assert wire.reply().outputs[0].shape == [1]
    assert wire.y == 0

    wire.send(5, output={"location": at(12, 2)})
    short = wire.reply()
    assert (short.error.kind, short.outputs[0].length) == (pb.Error.KIND_OUTPUT_INSUFFICIENT_SIZE, 4)
    wire.send(5, output={"location": at(8, 4)})
    assert "overlaps" in wire.reply().error.message
    wire.send(graphs.FOREVER, timeout_ns=1_000_000)
    assert wire.reply().error.kind == pb.Error.KIND_MISSED_DEADLINE

    for n in (5, 7):
        wire.send(n)
        assert wire.reply().outputs[0].length == 4
        assert wire.y == n


@pytest.mark.parametrize("by_lease", [False, True])
def test_shutting_the_write_side_or_ending_the_lease_cancels(wire, by_lease):
    wire.send(graphs.FOREVER)
    if by_lease:
        wire.side.close()
    else:
        wire.channel.shutdown(socket.SHUT_WR)

    with contextlib.suppress(ConnectionResetError):  # the worker had not yet read the request
        if reply := wire.reply():
            assert reply.error.kind == pb.Error.KIND_CANCELLED
        assert wire.reply() is None


@pytest.mark.parametrize("signalled", [True, False])
def test_a_pipe_is_a_fence_on_both_sides(wire, signalled):
    (start, give), (done, signal) = os.pipe(), os.pipe()
    wire.send(5, fenced=True)
    socket.send_fds(wire.channel, [b"f"], [signal, start])
    for fd in signal, start:
        os.close(fd)

    assert not select.select([done, wire.channel], [], [], 0.05)[0]
    wire.x[0] = 10
    if signalled:
        os.write(give, b"!")
    os.close(give)

    with open(done, "rb") as fence:
        assert fence.read() == ((1).to_bytes(8, sys.byteorder) if signalled else b"")
    assert wire.y == (15 if signalled else 0)
    assert wire.reply().HasField("error") != signalled
