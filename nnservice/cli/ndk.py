"""Build libneuralnetworks.so and NeuralNetworks.h, with which programs written for Android's NNAPI use the daemon."""

import argparse
import importlib.util
from pathlib import Path

from nnservice.errors import Unsupported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to put them; it is made if need be")


def main(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("cffi") is None:
        raise Unsupported("cffi is not installed: run `pip install '.[ndk]'` in the nnservice checkout")
    from nnservice.ndk.build import HEADER, LIBRARY, build

    build(args.folder)
    print(args.folder / LIBRARY, args.folder / HEADER, sep="\n")
    return 0
