"""Finding the daemon that a command talks to, or starting a private one."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

from nnservice.client import Client
from nnservice.client.client import TARGET_VARIABLE
from nnservice.client.credentials import Security
from nnservice.errors import Unavailable

_START_PATIENCE = 60

# There is no --token, because other users can read a command line.
_SECURITY = {
    "tls": ("", "use TLS, and trust the system's authorities"),
    "ca": ("FILE", "use TLS, and trust these authorities"),
    "cert": ("FILE", "this client's certificate chain"),
    "key": ("FILE", "the certificate's key"),
    "server_name": ("NAME", "the name in the daemon's certificate, if it is not the target's host"),
    "token_file": ("FILE", "send the bearer token in this file"),
    "cleartext_token": ("", "send the token without TLS even beyond loopback"),
}


def add_target(parser: argparse.ArgumentParser, otherwise: str = "a private daemon is started") -> None:
    parser.add_argument(
        "--target",
        default=os.environ.get(TARGET_VARIABLE),
        help=f"the daemon, as unix:PATH or HOST:PORT (default: ${TARGET_VARIABLE}; without it, {otherwise})",
    )
    group = parser.add_argument_group(
        "a secured daemon",
        "Each flag has a variable: --ca is NNSERVICE_CA. The token itself may be in NNSERVICE_TOKEN.",
    )
    for name, (metavar, text) in _SECURITY.items():
        flag = f"--{name.replace('_', '-')}"
        if metavar:
            group.add_argument(flag, metavar=metavar, help=text)
        else:
            group.add_argument(flag, action="store_true", default=None, help=text)


def security(args: argparse.Namespace) -> Security:
    return cast(Security, {name: getattr(args, name) for name in _SECURITY})


@contextmanager
def connect(args: argparse.Namespace) -> Iterator[Client]:
    with ExitStack() as stack:
        target = args.target or stack.enter_context(private_daemon())
        yield stack.enter_context(Client(target, wait=3 if args.target else _START_PATIENCE, **security(args)))


@contextmanager
def private_daemon() -> Iterator[str]:
    """Its target. It takes no listener from the environment, and ends with this process however that ends."""
    with tempfile.TemporaryDirectory(prefix="nnservice-") as folder, tempfile.TemporaryFile("w+") as log:
        own = ("NNSERVICE_MAX_", "NNSERVICE_ENGINE", "NNSERVICE_CACHE", "NNSERVICE_CORES")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NNSERVICE_") or k.startswith(own)}
        boot = (
            f"import ctypes, sys; ctypes.CDLL(None).prctl(1, {signal.SIGTERM:d});"  # PR_SET_PDEATHSIG
            "from nnservice.cli import main; sys.exit(main())"
        )
        path = os.path.join(folder, "nn.sock")
        command = [sys.executable, "-P", "-c", boot, "serve", "--socket", path, "--drain-timeout", "0"]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=log, env=environment, process_group=0
        ) as daemon:
            try:
                while not os.path.exists(path):
                    try:
                        daemon.wait(0.005)
                    except subprocess.TimeoutExpired:
                        continue
                    log.seek(0)
                    raise Unavailable(f"the private daemon did not start: {log.read().strip()}")
                yield f"unix:{path}"
            finally:
                daemon.kill()  # it holds nothing of anyone else's, and its workers end with it
