"""Running an engine for a command, in a process of its own: a damaged model can crash whatever parses it."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import TypeVar

from nnservice.errors import InvalidModel

T = TypeVar("T")


def in_child(function: Callable[..., T], *arguments: object) -> T:
    """The function's result or exception. It must be at a module's top level, and its arguments must pickle."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return child.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise InvalidModel("the engine crashed on this model, which is probably damaged") from None
