"""The table of workarounds. Each entry is one function, whose docstring gives an input that shows the fault."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from onnx import NodeProto

from nnservice.engines.onnx.editing import Restate
from nnservice.engines.onnx.scope import Scope

Test: TypeAlias = Callable[[NodeProto, Scope], object]
F = TypeVar("F", bound=Callable[..., Any])


class Restatement(NamedTuple):
    """Replaces a node by others that ONNX Runtime gets right."""

    operators: tuple[str, ...]
    restate: Restate


class UnsoundRewrite(NamedTuple):
    """Switches optimisers off for a model that has a node for which `applies` is true."""

    operators: tuple[str, ...]
    applies: Test
    optimizers: tuple[str, ...]


class Gap(NamedTuple):
    """Leaves a model to the reference engine. `applies` gives a few words on what is wrong, or nothing."""

    operators: tuple[str, ...]
    applies: Test


WORKAROUNDS: dict[str, Restatement | UnsoundRewrite | Gap] = {}


def restates(*operators: str) -> Callable[[F], F]:
    return _registering(lambda function: Restatement(operators, function))


def disables(*optimizers: str, at: tuple[str, ...]) -> Callable[[F], F]:
    return _registering(lambda function: UnsoundRewrite(at, function, optimizers))


def avoids(*operators: str) -> Callable[[F], F]:
    return _registering(lambda function: Gap(operators, function))


def _registering(entry: Callable[[Any], Restatement | UnsoundRewrite | Gap]) -> Callable[[F], F]:
    def register(function: F) -> F:
        WORKAROUNDS[function.__name__] = entry(function)
        return function

    return register
