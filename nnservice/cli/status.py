"""Show what a daemon holds. Exits 1 if it is absent or not ready, so it can serve as a probe."""

import argparse
import json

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
        models = [{field.name: getattr(row, field.name) for field in row.DESCRIPTOR.fields} for row in status.models]
        totals = {field.name: getattr(status, field.name) for field in status.DESCRIPTOR.fields}
        print(json.dumps(totals | {"engines": engines, "models": models}))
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
            failure = f"; its last worker {row.failure}" if row.failure else ""
            name = f" {row.name}" if row.name else ""
            print(
                printable(
                    f"model {row.id}{name}: {row.engine or 'loading'}, {row.bytes / 1e6:.1f} MB, {worker}{failure}"
                )
            )
    return 0 if status.ready else 1
