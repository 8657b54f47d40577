"""Run the daemon until SIGTERM or SIGINT, then drain. Each flag has a variable: --pool-root is NNSERVICE_POOL_ROOT."""

import argparse
import dataclasses
import logging
import os
import signal

# Before NumPy loads: the daemon does no linear algebra, and needs no pool of threads for it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from nnservice.api.server import serving
from nnservice.cli import logs
from nnservice.daemon.settings import Settings
from nnservice.environment import variable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for field in dataclasses.fields(Settings):
        flag, meta = f"--{field.name.replace('_', '-')}", field.metadata
        if meta["parse"] is bool:
            parser.add_argument(flag, action="store_true", default=None, help=meta["help"])
        else:
            text = meta["help"] + (f" (default: {field.default})" if field.default else "")
            parser.add_argument(flag, type=meta["parse"], metavar=meta["metavar"], help=text)


def main(args: argparse.Namespace) -> int:
    given = {
        field.name: variable(field.name, field.metadata["parse"])
        if (flag := getattr(args, field.name)) is None
        else flag
        for field in dataclasses.fields(Settings)
    }
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    logs.start(settings.log_format)
    # Any thread may be the one that a signal lands on, so it is passed to this one through a pipe.
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    with serving(settings):
        os.read(signalled, 1)
    logging.shutdown()
    os._exit(0)  # a request that outlasted the drain must not keep the process
