"""Run the daemon until SIGTERM or SIGINT, then drain. Each flag has a variable: --pool-root is NNSERVICE_POOL_ROOT."""

import argparse
import asyncio
import dataclasses
import logging
import os
import signal

# Before NumPy loads: the daemon does no linear algebra, and needs no pool of threads for it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import uvloop

from nnservice.cli import logs
from nnservice.daemon.settings import Settings, addresses
from nnservice.edges.serving import serve
from nnservice.environment import variable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for field in dataclasses.fields(Settings):
        flag, meta = f"--{field.name.replace('_', '-')}", field.metadata
        if meta["parse"] is bool:
            parser.add_argument(flag, action="store_true", default=None, help=meta["help"])
        else:
            text = meta["help"] + (f" (default: {field.default})" if field.default else "")
            action = "extend" if meta["parse"] is addresses else "store"
            parser.add_argument(flag, action=action, type=meta["parse"], metavar=meta["metavar"], help=text)


def main(args: argparse.Namespace) -> int:
    given = {
        field.name: variable(field.name, field.metadata["parse"])
        if (flag := getattr(args, field.name)) is None
        else flag
        for field in dataclasses.fields(Settings)
    }
    given["listen"] = given["listen"] and tuple(given["listen"])
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    logs.start(settings.log_format)
    uvloop.run(_serve_until_signalled(settings))
    return 0


async def _serve_until_signalled(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await serve(settings, stop)
    logging.shutdown()
    os._exit(0)  # a request that outlasted the drain must not keep the process
