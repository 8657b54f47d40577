"""Show what a daemon holds. Exits 1 if it is absent or not ready, so it can serve as a probe."""

import argparse
import json
from typing import Any

from nnservice.cli import printable
from nnservice.cli.connection import add_target, security
from nnservice.client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "this fails")
    parser.add_argument("--json", action="store_true")


def main(args: argparse.Namespace) -> int:
    with Client(args.target, wait=1, **security(args)) as client:
        status, engines = client.status(), dict(sorted(client.capabilities().engines.items()))
    status.leases -= 1  # our own
    if args.json:
        print(json.dumps(_fields(status) | {"engines": engines, "models": list(map(_fields, status.models))}))
    else:
        state = "ready" if status.ready else "not ready"
        print(f"nnservice {status.version}, pid {status.pid}: {state}, up {status.uptime_seconds:.0f} s")
        print("engines:", ", ".join(f"{name} {version}" for name, version in engines.items()))
        print(
            f"clients: {status.leases}, workers: {status.workers}, bursts: {status.bursts}, pools: {status.pools}, "
            f"buffers: {status.buffers} ({status.pool_bytes / 1e6:.1f} MB in all)"
        )
        for row in status.models:
            worker = f"worker {row.worker_pid}, {row.executions} executions" if row.worker_pid else "no worker"
            worker = f"{row.executions} executions" if row.engine == "ensemble" else worker
            failure = f"; its last worker {row.failure}" if row.failure else ""
            name = f" {row.name}" if row.name else ""
            print(
                printable(
                    f"model {row.id}{name}: {row.engine or 'loading'}, {row.bytes / 1e6:.1f} MB, {worker}{failure}"
                )
            )
            for warning in row.warnings:
                print(printable(f"  warning: {warning}"))
        for warning in status.warnings:
            print(printable(f"warning: {warning}"))
    return 0 if status.ready else 1


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields} | {
        "warnings": list(message.warnings)
    }
