"""A small service on the real server, run as a program: `python -m tests.transport.echo SETTINGS_AS_JSON`.

Messages are raw bytes. It prints its addresses as one line of JSON, and drains on SIGTERM.
"""

import asyncio
import base64
import collections
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import uvloop
from google.protobuf import descriptor_pb2, descriptor_pool
from prometheus_client import CollectorRegistry

from nnservice import errors
from nnservice.daemon.quota import MemoryQuota
from nnservice.daemon.settings import Settings
from nnservice.edges.transport import connection
from nnservice.edges.transport.server import Server

STREAMS = {"Sum": (True, False), "Sizes": (False, True), "Chat": (True, True), "Deaf": (True, True)}
UNARY = ["Echo", "EchoInTask", "Later", "Never", "Zeros", "Length", "Raise", "Who", "State"]


def describe():
    file = descriptor_pb2.FileDescriptorProto(name="echo.proto", package="test", syntax="proto3")
    file.message_type.add(name="Blob").field.add(name="text", number=1, type="TYPE_STRING", label="LABEL_OPTIONAL")
    service = file.service.add(name="Echo")
    for name, (requests, replies) in (dict.fromkeys(UNARY, (False, False)) | STREAMS).items():
        service.method.add(
            name=name, input_type="Blob", output_type="Blob", client_streaming=requests, server_streaming=replies
        )
    return descriptor_pool.DescriptorPool().Add(file).services_by_name["Echo"]


class Echo:
    def __init__(self, memory):
        self.memory, self.counts = memory, collections.Counter()

    def counter(self, name):
        return lambda: self.counts.update([name])

    def Echo(self, call, message):
        call.finish([message])

    async def EchoInTask(self, call):
        if value := call.header(b"x-initial"):
            call.send_headers([(b"x-initial", value)])
        if value := call.header(b"x-trailing-bin"):
            call.trailers.append((b"x-trailing-bin", base64.b64decode(value + b"==")))
        return bytes(await call.read())

    def Later(self, call, message):
        self.counts["later"] += 1
        asyncio.get_running_loop().call_later(float(message), call.finish, [b"done"])

    def Never(self, call, message):
        self.counts["waiting"] += 1
        call.on_cancel = self.counter("cancelled")
        call.peer.on_close(self.counter("closed"))

    def Zeros(self, call, message):
        self.counts["lent"] += 1
        call.finish([memoryview(bytes(int(message)))], self.counter("returned"))

    def Length(self, call, message):
        call.finish([b"%d" % len(message)])

    def Raise(self, call, message):
        name, _, text = bytes(message).decode().partition(" ")
        raise getattr(errors, name, ZeroDivisionError)(text)

    def Who(self, call, message):
        left = call.deadline and call.deadline - time.monotonic()
        call.finish([json.dumps([call.caller.user, call.caller.rights.name, call.peer.kind, left]).encode()])

    def State(self, call, message):
        call.finish([json.dumps(self.counts | collections.Counter(memory=self.memory.used)).encode()])

    async def Sum(self, call):
        return b"%d" % sum([len(message) async for message in call])

    async def Sizes(self, call):
        for size in (await call.read()).split():
            await call.write([bytes(int(size))])
            self.counts["written"] += 1

    async def Chat(self, call):
        try:
            async for message in call:
                await call.write([message])
        except asyncio.CancelledError:
            self.counts["cancelled"] += 1
            raise

    async def Deaf(self, call):
        await asyncio.sleep(float(call.header(b"x-seconds") or 1000))
        return await self.Sum(call)

    def http(self, request):
        name, *argument = request.target.decode("latin-1").lstrip("/").split("/")
        if name == "never":
            request.on_cancel = self.counter("cancelled")
        elif name == "later":
            asyncio.get_running_loop().call_later(float(argument[0]), request.respond, 200, [], [request.body])
        elif name == "zeros":
            self.counts["lent"] += 1
            request.respond(200, [], [bytes(int(argument[0]))], self.counter("returned"))
        elif name == "who":
            request.respond(200, [], [request.caller.user.encode()])
        elif name == "echo":
            request.respond(200, [], [request.body])
        else:
            raise errors.NotFound("no such page")


class Readiness:
    def __init__(self):
        self.objections, self.listeners = set(), []

    def __bool__(self):
        return not self.objections

    def subscribe(self, listener):
        self.listeners.append(listener)


async def main(options):
    connection.CHECK_SECONDS = options.pop("check_seconds", connection.CHECK_SECONDS)
    paths = ("socket", "tls_cert", "tls_key", "tls_client_ca", "tokens", "rights")
    settings = Settings(**{name: Path(value) if name in paths else value for name, value in options.items()})
    server, readiness = Server(settings), Readiness()
    echo = Echo(MemoryQuota(settings.max_memory, "bytes", "max-memory"))
    server.add_service(describe(), echo)
    server.add_http(echo.http)
    await server.start(CollectorRegistry(), readiness, echo.memory)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    print(json.dumps([server.addresses, server.metrics_address]), flush=True)
    await stop.wait()
    readiness.objections = {"draining"}
    for listener in readiness.listeners:
        listener(False)
    server.stop_accepting()
    await asyncio.sleep(settings.drain_timeout)
    await server.close()


if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(level=logging.INFO)
    uvloop.run(main(json.loads(sys.argv[1])))
