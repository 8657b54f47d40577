"""Finding the daemon that a command talks to, or starting a private one."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

from nnservice.client import Client
from nnservice.client.credentials import Security
from nnservice.client.private import TARGET_VARIABLE, private_daemon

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
