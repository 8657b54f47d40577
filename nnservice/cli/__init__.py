"""An inference daemon in the style of Android's Neural Networks HAL."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from nnservice import __version__
from nnservice.errors import Error

# Each is a module beside this one, imported only when it is asked for.
COMMANDS = {
    "serve": "run the daemon",
    "run": "run a model once",
    "status": "show what a daemon holds",
    "bench": "time a model",
    "verify": "run test cases through a daemon",
    "inspect": "show a model's inputs, outputs and operations",
    "compare": "compare two tensor files",
    "ndk": "build libneuralnetworks.so, for programs written for Android's NNAPI",
}


def main(argv: Sequence[str] | None = None) -> int:
    # gRPC's own log is in another format, and repeats as it is what any peer sends in a handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("nnservice", description=__doc__)
    parser.add_argument("--version", action="version", version=f"nnservice {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {name: commands.add_parser(name, help=summary) for name, summary in COMMANDS.items()}
    name = argv[0] if argv and argv[0] in COMMANDS else parser.parse_args(argv).command
    module = importlib.import_module(f"nnservice.cli.{name}")
    parsers[name].description = module.__doc__
    module.add_arguments(parsers[name])
    try:
        code: int = module.main(parsers[name].parse_intermixed_args(argv[1:]))
        sys.stdout.flush()
    except Error as error:
        print(f"nnservice {name}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code


def printable(text: str) -> str:
    """Text from a model or a daemon, with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
